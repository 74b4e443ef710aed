#include "launch/session.h"

#include <algorithm>
#include <cstdio>
#include <numeric>

#include "comm/control/message_parts.h"
#include "comm/control/shared_inputs.h"
#include "launch/connections.h"

namespace meshwright {
namespace {

PlanInfo info_of(const Message& answer) {
  const auto& ready = *answer.as<wire::PlanReadyT>();
  return {ready.plan, ready.has_work, from_wire(ready.inputs), from_wire(ready.outputs), ready.spare_bytes};
}

}  // namespace

bool PlanInfo::leaves_room_for(const std::vector<int64_t>& held_bytes) const {
  return std::ranges::equal(held_bytes, spare_bytes, std::less_equal());
}

Session::Session(Ticket ticket)
    : ticket_(std::move(ticket)), channels_(connect_all(loop_, ticket_.nodes, Secret::read(ticket_.secret_file))) {
  wire::AttachT attach;
  attach.job = ticket_.job;
  for (size_t node = 0; node < channels_.size(); ++node) {
    channels_[node]->start([this, node](Message message) { receive(node, std::move(message)); },
                           [this, node](const std::string& reason) {
                             const std::lock_guard lock(mutex_);
                             record_failure(concat("lost the connection to ", ticket_.name(node), ": ", reason));
                           });
    channels_[node]->send(Message(attach));
  }
  thread_ = std::thread([this] { loop_.run(); });
}

Session::~Session() {
  loop_.post([this] { loop_.stop(); });
  thread_.join();
}

void Session::send(size_t node, Message message) {
  loop_.post(
      [this, node, held = std::make_shared<Message>(std::move(message))] { channels_[node]->send(std::move(*held)); });
}

void Session::send_to_rank(Message message) {
  const size_t node = ticket_.node_of(message.rank());
  send(node, std::move(message));
}

void Session::record_failure(const std::string& text) {
  if (!failure_) failure_ = text;
  changed_.notify_all();
}

void Session::wait(std::unique_lock<std::mutex>& lock, const std::function<bool()>& done) {
  changed_.wait(lock, [&] { return failure_ || done(); });
  if (failure_) fail(*failure_);
}

void Session::receive(size_t node, Message message) {
  if (message.kind() == wire::Body::Load) {  // At once, so that it arrives ahead of the plan's first run.
    const OwnedChannel& home = channels_[ticket_.node_of(message.rank())];
    return home->send(std::move(message));
  }
  const std::lock_guard lock(mutex_);
  if (const auto* done = message.as<wire::DoneT>()) {
    running_.at(done->run).issued.insert(message.rank());
    if (--running_.at(done->run).ranks_left == 0) running_.erase(done->run);
  } else if (const auto* issued = message.as<wire::IssuedT>()) {
    running_.at(issued->run).issued.insert(message.rank());
  } else if (message.kind() == wire::Body::PlanReady || message.kind() == wire::Body::Description ||
             message.kind() == wire::Body::Unload) {
    answer_ = std::move(message);
  } else if (message.kind() == wire::Body::Piece) {
    pieces_[message.rank()] = std::move(message.payload);
  } else if (const auto* found = message.as<wire::FoundT>()) {
    found_.push_back(found->found);
  } else if (const auto* failure = message.as<wire::FailureT>(); failure != nullptr && !failure_) {
    std::string text = concat(ticket_.name(node, message.rank()), ": ", failure->text);
    if (failure->origin >= 0) {
      text += concat("\n  The op was recorded at ", running_.at(failure->run).locate(failure->origin));
      // Only this process knows the line, and the script may never ask for a result again.
      std::fprintf(stderr, "meshwright: %s\n", text.c_str());
    }
    record_failure(text);
  }
  changed_.notify_all();
}

Message Session::ask(Message request) {
  send_releases();
  send(0, std::move(request));
  std::unique_lock lock(mutex_);
  wait(lock, [&] { return answer_.has_value(); });
  return *std::exchange(answer_, std::nullopt);
}

PlanInfo Session::plan(int64_t segment, const Graph* graph, const std::vector<Placement>& inputs,
                       const std::vector<int64_t>& held_bytes) {
  wire::PlanRequestT request;
  request.segment = segment;
  request.inputs = to_wire(inputs);
  request.held_bytes = held_bytes;
  return info_of(ask(Message(std::move(request), -1, graph == nullptr ? Blob() : Blob::of(encode(*graph)))));
}

PlanInfo Session::plan_moves(const std::vector<Move>& moves) { return info_of(ask(Message(to_wire(moves)))); }

std::optional<PlanInfo> Session::plan_step(const StepTrace& trace) {
  PlanInfo first = info_of(ask(Message(to_wire(trace))));
  return first.id < 0 ? std::nullopt : std::optional(std::move(first));
}

PlanDescription Session::describe(int plan) {
  wire::DescribeT request;
  request.plan = plan;
  const Message answer = ask(Message(request));
  return {answer.as<wire::DescriptionT>()->summary, answer.as<wire::DescriptionT>()->details};
}

void Session::forget(const Evicted& evicted) {
  wire::ForgetT request;
  request.segments = evicted.segments;
  request.moves = evicted.moves;
  const Message answer = ask(Message(std::move(request)));
  for (int rank = 0; computes() && rank < ticket_.ranks(); ++rank)
    send_to_rank(Message(*answer.as<wire::UnloadT>(), rank));
}

bool Session::workers_have(const std::string& op) {
  if (!computes() || op.starts_with("aten::")) return computes();
  if (const auto known = workers_have_.find(op); known != workers_have_.end()) return known->second;
  wire::LookupT lookup;
  lookup.op = op;
  for (int rank = 0; rank < ticket_.ranks(); ++rank) send_to_rank(Message(lookup, rank));
  std::unique_lock lock(mutex_);
  wait(lock, [&] { return std::ssize(found_) == ticket_.ranks(); });
  return workers_have_[op] = std::ranges::count(std::exchange(found_, {}), false) == 0;
}

Handle Session::upload(const TensorType& type, const Placement& placement, const Blob& data) {
  wire::UploadT upload;
  upload.handle = next_handle_++;
  upload.dtype = static_cast<uint8_t>(type.dtype);
  send_releases();
  {
    const std::lock_guard lock(release_mutex_);
    holdings_.add(upload.handle, type, placement);
  }
  for (int rank = placement.mesh.first; computes() && placement.mesh.contains(rank); ++rank) {
    const Region piece = piece_of(type.shape, placement.layout, placement.mesh, rank);
    const Slice slice(whole_region(type.shape), piece, type.dtype);
    const std::optional<size_t> offset = slice.contiguous_offset();
    const Blob payload = offset ? data.part(*offset, slice.bytes()) : Blob::allocate(slice.bytes());
    if (!offset) slice.pack(data.bytes.data(), payload.bytes.data());
    upload.shape = shape_of(piece);
    const std::optional<wire::SharedPlace> place = find_shared(payload.bytes);
    upload.shared = place ? std::make_unique<wire::SharedPlace>(*place) : nullptr;
    if (place) lent_.push_back(payload);
    send_to_rank(Message(upload, rank, place ? Blob() : payload));
  }
  return upload.handle;
}

std::vector<Handle> Session::run(const PlanInfo& plan, std::vector<Handle> inputs, const std::vector<Handle>& consumed,
                                 const std::vector<TensorType>& outputs, const std::vector<Scalar>& scalars,
                                 Locate locate) {
  wire::RunT run;
  run.run = next_run_++;
  run.plan = plan.id;
  run.inputs = std::move(inputs);
  run.outputs.resize(plan.outputs.size());
  std::iota(run.outputs.begin(), run.outputs.end(), next_handle_);
  next_handle_ += std::ssize(run.outputs);
  {
    const std::lock_guard lock(release_mutex_);
    for (const Handle handle : consumed) holdings_.remove(handle);
    for (size_t index = 0; index < outputs.size(); ++index)
      holdings_.add(run.outputs[index], outputs[index], plan.outputs[index]);
  }
  if (!computes()) return run.outputs;
  run.scalars = to_wire(scalars);
  run.math = std::make_unique<wire::MathMode>(to_wire(math_));
  {
    std::unique_lock lock(mutex_);
    wait(lock, [&] { return running_.size() < kRunsAhead; });
    running_[run.run] = {ticket_.ranks(), std::move(locate), {}, std::exchange(lent_, {})};
  }
  send_releases();
  for (int rank = 0; rank < ticket_.ranks(); ++rank) send_to_rank(Message(run, rank));
  return run.outputs;
}

std::vector<Blob> Session::read(Handle handle, const TensorType& type, const Placement& placement) {
  const auto& [mesh, layout] = placement;
  wire::FetchT fetch;
  fetch.handle = handle;
  std::map<int, int> term_of;  // For each rank that is asked: one of those with the same piece.
  for (int rank = mesh.first; mesh.contains(rank); ++rank) {
    bool repeats = false;
    int term = 0;
    for (size_t axis = 0; axis < layout.size(); ++axis) {
      repeats = repeats || (layout[axis].is_broadcast() && mesh.coordinate(rank, axis) > 0);
      if (layout[axis].is_partial()) term = term * mesh.axes[axis] + mesh.coordinate(rank, axis);
    }
    if (repeats) continue;
    term_of[rank] = term;
    send_to_rank(Message(fetch, rank));
  }

  std::unique_lock lock(mutex_);
  // So that a read never succeeds after an error that it should have shown. A GPU may still be at work, and a loss
  // that it has sent already lets the script record the next step meanwhile.
  wait(lock, [&] { return pieces_.size() == term_of.size() && all_issued(); });
  const std::map<int, Blob> pieces = std::exchange(pieces_, {});
  lock.unlock();

  std::vector<Blob> terms(term_of.rbegin()->second + 1);
  for (const auto& [rank, piece] : pieces) {
    const Slice slice(whole_region(type.shape), piece_of(type.shape, layout, mesh, rank), type.dtype);
    require(slice.bytes() == piece.bytes.size(), "rank ", rank, " sent a piece of the wrong size");
    Blob& term = terms[term_of.at(rank)];
    if (terms.size() == pieces.size()) {
      term = piece;
      continue;
    }
    if (!term.owner) term = Blob::allocate(type.bytes());
    slice.unpack(piece.bytes.data(), term.bytes.data());
  }
  return terms;
}

void Session::release(Handle handle) {
  const std::lock_guard lock(release_mutex_);
  released_.push_back(handle);
  holdings_.remove(handle);
}

std::vector<int64_t> Session::held_bytes(std::span<const Handle> except) {
  const std::lock_guard lock(release_mutex_);
  return holdings_.bytes(ticket_.ranks(), except);
}

void Session::send_releases() {
  wire::ReleaseT release;
  {
    const std::lock_guard lock(release_mutex_);
    release.handles.swap(released_);
  }
  if (release.handles.empty() || !computes()) return;
  for (int rank = 0; rank < ticket_.ranks(); ++rank) send_to_rank(Message(release, rank));
}

void Session::synchronize() {
  send_releases();
  std::unique_lock lock(mutex_);
  wait(lock, [&] { return running_.empty(); });
}

bool Session::wait_at_most(std::chrono::milliseconds patience, const std::function<bool()>& done) {
  std::unique_lock lock(mutex_);
  auto ended = [&] { return failure_ || done(); };
  const bool in_time = ended() || (patience.count() > 0 && changed_.wait_for(lock, patience, ended));
  if (failure_) fail(*failure_);
  return in_time;
}

bool Session::all_issued() const {
  return std::ranges::all_of(running_,
                             [&](const auto& run) { return std::ssize(run.second.issued) == ticket_.ranks(); });
}

bool Session::await_runs(size_t unfinished, std::chrono::milliseconds patience) {
  return wait_at_most(patience, [&] { return running_.size() <= unfinished; });
}

bool Session::await_issue(std::chrono::milliseconds patience) {
  return wait_at_most(patience, [&] { return all_issued(); });
}

void Session::note_host_op(const std::string& name) {
  wire::HostOpT op;
  op.name = name;
  send(0, Message(std::move(op)));
}

}  // namespace meshwright
