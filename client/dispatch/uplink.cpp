#include "client/dispatch/uplink.h"

#include <algorithm>
#include <cstdio>
#include "base/process.h"

namespace meshwright {
namespace {

// A script may be deaf to signals for this long.
constexpr std::chrono::milliseconds kBriefRun{50};
constexpr size_t kMostBriefPlans = 1024;

Message reached(int attempt, wire::Milestone milestone) {
  wire::ReachedT news;
  news.attempt = attempt;
  news.milestone = milestone;
  return Message(news);
}

}  // namespace

void Uplink::open(const std::string& link, Listeners listeners) {
  listeners_ = std::move(listeners);
  raise_descriptor_limit();
  ticks_ = loop_.every(std::chrono::seconds(1), [this] {
    report_traffic();
    listeners_.on_second();
  });
  launcher_ = OwnedChannel(connect_locally(loop_, link));
  launcher_->start([this](const Message& message) { from_launcher(message); },
                   [this](const std::string&) {
                     const std::lock_guard lock(mutex_);
                     record_failure("the job's launcher has gone");
                   });
  thread_ = std::thread([this] { loop_.run(); });
}

void Uplink::close() {
  if (!thread_.joinable()) return;
  loop_.post([this] { loop_.stop(); });
  thread_.join();
  const std::lock_guard lock(mutex_);
  record_failure("the script has left its job");
}

void Uplink::from_launcher(const Message& message) {
  if (const auto* notice = message.as<wire::NoticeT>()) return listeners_.on_hunger(notice->text);
  const std::lock_guard lock(mutex_);
  if (const auto* failure = message.as<wire::FailureT>()) take_failure(*failure);
  if (message.kind() == wire::Body::Hardware) correction_ = message;
  if (const auto* roster = message.as<wire::RosterT>()) {
    newest_ = offered_ = *roster;
    settled_ = false;
    changed_.notify_all();
    listeners_.on_roster();
  }
}

const Roster& Uplink::take_roster() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return failure_ || offered_; });
  if (failure_) fail(*failure_);
  terms_ = *std::exchange(offered_, std::nullopt);
  roster_ = from_wire(terms_);
  attempt_ = roster_.attempt;
  nodes_ = roster_.nodes.size();
  inbox_ = {};
  has_advanced_ = false;
  return roster_;
}

wire::RosterT Uplink::newest_roster() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return failure_ || newest_; });
  if (failure_) fail(*failure_);
  return newest_.value();
}

std::optional<Message> Uplink::take_correction() {
  const std::lock_guard lock(mutex_);
  return std::exchange(correction_, std::nullopt);
}

void Uplink::attach(int first_plan) {
  wire::AttachT request;
  request.attempt = roster_.attempt;
  request.first_plan = first_plan;
  loop_.post([this, roster = roster_, terms = terms_, request] {
    dialled_attempt_ = roster.attempt;
    channels_ = std::vector<OwnedChannel>(roster.nodes.size());
    std::vector<Dial> dials;
    for (size_t node = 0; node < roster.nodes.size(); ++node) dials.push_back(dial_for(roster, node, terms, request));
    connect_all(loop_, std::move(dials));
  });
  std::unique_lock lock(mutex_);
  wait(lock, [&] { return inbox_.connections == roster_.nodes.size(); });
}

Dial Uplink::dial_for(const Roster& roster, size_t node, const wire::RosterT& terms, const wire::AttachT& request) {
  auto complain = [this, attempt = roster.attempt, id = roster.ids[node]](const std::string& text) {
    wire::TroubleT trouble;
    trouble.attempt = attempt;
    trouble.node = id;
    trouble.text = text;
    launcher_->send(Message(std::move(trouble)));
  };
  auto connected = [=, this, timeout = terms.timeout](std::shared_ptr<Channel> channel, const Refusal& refusal) {
    if (roster.attempt != dialled_attempt_) return;
    if (!channel) return complain(concat("the script cannot connect to ", roster.name(node), ": ", refusal.text));
    channel->set_patience(2 * timeout);
    channel->start([this, attempt = roster.attempt](Message message) { from_node(attempt, std::move(message)); },
                   [complain, name = roster.name(node)](const std::string& reason) {
                     complain(concat("lost the connection to ", name, ": ", reason));
                   });
    channel->send(Message(request));
    channels_[node] = OwnedChannel(std::move(channel));
    const std::lock_guard lock(mutex_);
    inbox_.connections += roster.attempt == attempt_ ? 1 : 0;
    changed_.notify_all();
  };
  return {roster.nodes[node], Secret::from_bytes(terms.key, terms.job), connected};
}

void Uplink::settle() {
  const std::lock_guard lock(mutex_);
  settled_ = !offered_;
  changed_.notify_all();
}

bool Uplink::is_settled() {
  const std::lock_guard lock(mutex_);
  if (failure_) fail(*failure_);
  return settled_;
}

void Uplink::send(size_t node, Message message) {
  if (message.kind() != wire::Body::Release) ++orders_sent_;
  loop_.post([this, node, held = std::make_shared<Message>(std::move(message))] {
    if (node < channels_.size() && channels_[node]) channels_[node]->send(std::move(*held));
  });
}

void Uplink::send_to_rank(Message message) {
  const size_t node = roster_.node_of(message.rank());
  send(node, std::move(message));
}

void Uplink::send_to_nodes(Message message) {
  if (message.kind() != wire::Body::Release) ++orders_sent_;
  loop_.post([this, held = std::make_shared<const Message>(std::move(message))] {
    for (const OwnedChannel& channel : channels_) {
      if (channel) channel->send(*held);
    }
  });
}

void Uplink::report_traffic() {
  loop_.post([this] {
    if (process_traffic.sent + process_traffic.received == reported_bytes_) return;
    wire::TrafficT totals;
    totals.sent_bytes = process_traffic.sent;
    totals.received_bytes = process_traffic.received;
    launcher_->send(Message(totals));
    reported_bytes_ = process_traffic.sent + process_traffic.received;
  });
}

void Uplink::tell_launcher(Message message) {
  loop_.post([this, held = std::make_shared<Message>(std::move(message))] { launcher_->send(std::move(*held)); });
}

void Uplink::report(wire::Milestone milestone) { tell_launcher(reached(roster_.attempt, milestone)); }

void Uplink::fail_job(const std::string& text) {
  const std::lock_guard lock(mutex_);
  if (!failure_) tell_launcher(Message(failure_of(text)));
  record_failure(text);
}

void Uplink::record_failure(const std::string& text) {
  if (!failure_) failure_ = text;
  changed_.notify_all();
}

void Uplink::from_node(int attempt, Message message) {
  using enum wire::Body;
  const wire::Body kind = message.kind();
  if (kind == ShardsWritten) return listeners_.on_shards_written(attempt, message);
  const std::lock_guard lock(mutex_);
  if (attempt != attempt_) return;
  if (const auto* done = message.as<wire::DoneT>()) {
    finish_run(done->run, message.rank());
  } else if (const auto* issued = message.as<wire::IssuedT>()) {
    inbox_.running.at(issued->run).issued.insert(message.rank());
  } else if (kind == Load) {
    inbox_.loads.push_back(std::move(message));
  } else if (kind == Piece && inbox_.overdue.missing > 0) {
    --inbox_.overdue.missing;
    inbox_.overdue.pieces.push_back(std::move(message));
  } else if (kind == Piece || kind == Found || kind == Filled || kind == Digested || kind == Decoded) {
    inbox_.answers.push_back(std::move(message));
  } else if (const auto* saved = message.as<wire::SavedT>()) {
    inbox_.saved[message.rank()] = *saved;
  } else {
    inbox_.reply = std::move(message);
  }
  changed_.notify_all();
}

void Uplink::take_failure(wire::FailureT failure) {
  if (failure_) return;
  const auto lines = lines_.find(failure.run);
  if (lines != lines_.end()) failure.text += "\n  The op was recorded at " + lines->second(failure.origin);
  if (failure.fault == wire::Fault::Op && lines != lines_.end()) {
    if (!failed_op_ || failure.run < failed_op_->run) failed_op_ = std::move(failure);
    return;
  }
  if (failure.fault == wire::Fault::Op) {
    failure.text = "the job cannot recover, as a run that had succeeded has failed in its replay: " + failure.text;
    launcher_->send(Message(failure_of(failure.text)));
  } else if (failure.origin >= 0) {
    // Only this process knows the line, and the script may never ask for a result again.
    std::fprintf(stderr, "meshwright: %s\n", failure.text.c_str());
  }
  record_failure(failure.text);
}

std::optional<wire::FailureT> Uplink::take_failed_op() {
  const std::lock_guard lock(mutex_);
  return std::exchange(failed_op_, std::nullopt);
}

bool Uplink::has_failed() {
  const std::lock_guard lock(mutex_);
  return failure_.has_value();
}

void Uplink::finish_run(int64_t run, int rank) {
  Running& running = inbox_.running.at(run);
  running.issued.insert(rank);
  if (--running.nodes_left > 0) return;
  if (running.advances && run > newest_finished_) {
    newest_finished_ = run;
    if (!std::exchange(has_advanced_, true)) launcher_->send(reached(attempt_, wire::Milestone::Advanced));
  }
  if (brief_plans_.size() > kMostBriefPlans) brief_plans_.clear();
  const bool was_brief = std::chrono::steady_clock::now() - running.sent_at < kBriefRun;
  was_brief ? void(brief_plans_.insert(running.plan)) : void(brief_plans_.erase(running.plan));
  inbox_.running.erase(run);
  lines_.erase(run);
}

void Uplink::wait(std::unique_lock<std::mutex>& lock, const std::function<bool()>& done) {
  changed_.wait(lock, [&] { return failure_ || offered_ || done(); });
  if (failure_) fail(*failure_);
  if (offered_) throw Interrupted();
}

Uplink::Answer Uplink::ask(const Message& request) {
  send(0, request);
  std::unique_lock lock(mutex_);
  wait(lock, [&] { return inbox_.reply.has_value(); });
  return {*std::exchange(inbox_.reply, std::nullopt), std::exchange(inbox_.loads, {})};
}

std::vector<Message> Uplink::await_answers(size_t count) {
  std::unique_lock lock(mutex_);
  // A worker may still be at work, and a loss that it has sent already lets the script record the next step meanwhile.
  wait(lock, [&] { return inbox_.answers.size() == count && all_issued(); });
  return std::exchange(inbox_.answers, {});
}

std::vector<Message> Uplink::await_pieces(int64_t handle, size_t count) {
  auto is_due = [&] {
    return failure_ || offered_ || inbox_.running.empty() || (all_issued() && inbox_.answers.size() == count);
  };
  if (std::unique_lock lock(mutex_); !changed_.wait_for(lock, kBriefRun, is_due)) {
    const size_t missing = count - inbox_.answers.size();
    inbox_.overdue = {handle, orders_sent_, missing, std::exchange(inbox_.answers, {})};
    brief_plans_.clear();
    throw Overdue();
  }
  return await_answers(count);
}

void Uplink::await_overdue_pieces() {
  std::unique_lock lock(mutex_);
  if (inbox_.overdue.missing > 0) wait(lock, [&] { return inbox_.overdue.missing == 0; });
}

// To ask again would be overdue again, for as long as the workers are inside long ops.
std::optional<std::vector<Message>> Uplink::take_overdue_pieces(int64_t handle) {
  std::unique_lock lock(mutex_);
  OverdueRead read = std::exchange(inbox_.overdue, {});
  if (read.handle != handle || read.orders_sent != orders_sent_) return std::nullopt;
  wait(lock, [&] { return all_issued(); });
  return std::move(read.pieces);
}

std::map<int, Blob> Uplink::fetch(int64_t handle, std::map<int, int64_t> sizes) {
  std::map<int, Blob> pieces;
  wire::FetchT wanted;
  wanted.handle = handle;
  for (; !sizes.empty(); wanted.offset += kTensorPartBytes) {
    for (const auto& [rank, size] : sizes) {
      wanted.bytes = std::min(size - wanted.offset, kTensorPartBytes);
      send_to_rank(Message(wanted, rank));
    }
    for (const Message& answer : await_pieces(handle, sizes.size())) {
      const int rank = answer.rank();
      const int64_t size = sizes.at(rank);
      require(std::ssize(answer.payload.bytes) == std::min(size - wanted.offset, kTensorPartBytes), "rank ", rank,
              " sent a piece of the wrong size");
      if (wanted.offset == 0) pieces[rank] = size <= kTensorPartBytes ? answer.payload : Blob::allocate(size);
      if (size > kTensorPartBytes) std::ranges::copy(answer.payload.bytes, pieces[rank].bytes.begin() + wanted.offset);
    }
    std::erase_if(sizes, [&](const auto& entry) { return entry.second <= wanted.offset + kTensorPartBytes; });
  }
  return pieces;
}

bool Uplink::look_up(const std::string& op) {
  wire::LookupT lookup;
  lookup.op = op;
  send_to_nodes(Message(std::move(lookup)));
  return std::ranges::all_of(await_answers(roster_.nodes.size()),
                             [](const Message& answer) { return answer.as<wire::FoundT>()->found; });
}

void Uplink::pace(size_t node, int64_t bytes, bool of_model) {
  constexpr int64_t kMostModelBytes = int64_t{32} << 20;
  constexpr int64_t kMostBytesOnNode = int64_t{96} << 20;
  unconfirmed_model_bytes_ += of_model ? bytes : 0;
  const int64_t on_node = unconfirmed_bytes_[node] += bytes;
  if (unconfirmed_model_bytes_ < kMostModelBytes && on_node < kMostBytesOnNode) return;
  unconfirmed_model_bytes_ = 0;
  unconfirmed_bytes_.clear();
  try {
    look_up("");
  } catch (const Interrupted&) {  // The next wait throws it again.
  }
}

void Uplink::note_run(int64_t run, int plan, bool advances, std::vector<Blob> lent) {
  unconfirmed_bytes_.clear();  // Only so many runs are ever ahead.
  const std::lock_guard lock(mutex_);
  inbox_.running[run] = {nodes_, advances, {}, std::move(lent), plan, std::chrono::steady_clock::now()};
}

void Uplink::note_lines(int64_t run, Locate locate) {
  const std::lock_guard lock(mutex_);
  lines_[run] = std::move(locate);
}

bool Uplink::may_fail(int64_t run) {
  const std::lock_guard lock(mutex_);
  return lines_.contains(run);
}

void Uplink::void_runs_from(int64_t run) {
  const std::lock_guard lock(mutex_);
  lines_.erase(lines_.lower_bound(run), lines_.end());
}

void Uplink::note_save() {
  const std::lock_guard lock(mutex_);
  for (auto& entry : inbox_.running) entry.second.precedes_save = true;
}

void Uplink::await_runs(size_t unfinished) {
  std::unique_lock lock(mutex_);
  wait(lock, [&] { return inbox_.running.size() <= unfinished; });
}

std::optional<std::map<int, wire::SavedT>> Uplink::take_saved(size_t count, bool waits) {
  std::unique_lock lock(mutex_);
  auto complete = [&] {
    auto is_in_doubt = [](const auto& run) { return run.second.precedes_save; };
    return inbox_.saved.size() == count && std::ranges::none_of(inbox_.running, is_in_doubt);
  };
  if (waits) wait(lock, complete);
  return complete() ? std::optional(std::exchange(inbox_.saved, {})) : std::nullopt;
}

bool Uplink::wait_at_most(std::chrono::milliseconds patience, const std::function<bool()>& done) {
  std::unique_lock lock(mutex_);
  auto ended = [&] { return failure_ || (settled_ && inbox_.overdue.missing == 0 && done()); };
  const bool in_time = ended() || (patience.count() > 0 && changed_.wait_for(lock, patience, ended));
  if (failure_) fail(*failure_);
  return in_time;
}

bool Uplink::all_issued() const {
  return std::ranges::all_of(inbox_.running, [&](const auto& run) { return run.second.issued.size() == nodes_; });
}

bool Uplink::has_at_most(size_t unfinished_runs, std::chrono::milliseconds patience) {
  return wait_at_most(patience, [&] { return inbox_.running.size() <= unfinished_runs; });
}

bool Uplink::is_ready_for_read(std::chrono::milliseconds patience) {
  auto is_brief = [&](const auto& run) { return brief_plans_.contains(run.second.plan); };
  return wait_at_most(patience, [&] { return all_issued() || std::ranges::all_of(inbox_.running, is_brief); });
}

}  // namespace meshwright
