#include "client/session.h"

#include <algorithm>
#include <iomanip>
#include <numeric>
#include "client/dispatch/script_times.h"
#include "ops/definition.h"

namespace meshwright {

template <class Work>
auto Session::use(Work work) {
  const std::lock_guard lock(mutex_);
  for (;;) {
    catch_up();
    if (failed_run_) {
      dispatcher_.resume();
      uplink_.void_runs_from(failed_run_->run);
      throw *std::exchange(failed_run_, std::nullopt);
    }
    try {
      uplink_.await_overdue_pieces();
      std::unique_lock releasing(release_mutex_);
      std::vector<Handle> handles = std::exchange(released_, {});
      std::erase_if(handles, [&](Handle handle) { return !retained_.extract(handle).empty(); });
      releasing.unlock();
      dispatcher_.release(std::move(handles));
      return work();
    } catch (const Uplink::Interrupted&) {
      continue;
    }
  }
}

Session::Session(Ticket ticket, Arithmetic arithmetic)
    : ticket_(std::move(ticket)),
      arithmetic_(std::move(arithmetic)),
      ranks_(ticket_.ranks),
      dispatcher_(uplink_, ticket_, arithmetic_,
                  {[this](const Journal::Entry& entry) {
                     if (!catching_up_) history_.record(entry);
                   },
                   [this] { return !catching_up_ && catch_up(); },
                   [this](Handle handle, const Holdings::Held& value) { return history_.shelve(handle, value); },
                   [this](Handle handle, const Holdings::Held& value, const StoredPtr& source) {
                     return catching_up_ ? source : history_.secure(handle, value, source);
                   }}) {
  auto wake = [this] { recovery_.post([this] { attend(); }); };
  auto on_second = [this, wake] {
    if (history_.holds_up_a_writer()) wake();
  };
  auto on_hunger = [this](const std::string& notice) {
    wire::NoticeT whole;
    whole.text = concat(notice, ' ', ScriptTimes::of_process().explain(ticket_.settings.loads_on_nodes));
    uplink_.tell_launcher(Message(std::move(whole)));
  };
  auto on_shards_written = [this](int attempt, const Message& message) {
    const auto& answer = *message.as<wire::ShardsWrittenT>();
    if (const auto writer = find_writer(answer.save)) writer->hear(attempt, message.rank(), answer);
  };
  uplink_.open(ticket_.link, {wake, on_second, on_hunger, on_shards_written});
}

void Session::attend() try {
  const std::lock_guard lock(mutex_);
  catch_up();
  history_.replace_changing_files(dispatcher_.holdings());
} catch (const Uplink::Interrupted&) {  // The new roster calls it again.
  return;
} catch (const Error&) {  // The script meets it at its next call.
  return;
}

bool Session::catch_up() {
  const int planners = planners_;
  while (!uplink_.is_settled()) {
    catching_up_ = true;
    try {
      join_attempt();
    } catch (const Uplink::Interrupted&) {
      continue;
    } catch (const std::exception& error) {
      uplink_.fail_job(concat("the job cannot recover, as ", error.what()));
    }
  }
  catching_up_ = false;
  return planners == planners_;
}

void Session::join_attempt() {
  history_.close_attempt();
  const Roster& roster = uplink_.take_roster();
  if (const std::optional<wire::FailureT> failure = uplink_.take_failed_op()) retract(*failure);
  ranks_ = roster.ranks();
  const Snapshot& snapshot = history_.snapshot();
  const bool has_begun = !snapshot.values().empty() || history_.journal().bytes() > 0;
  // A journal that began on other nodes names plans for those, until a snapshot here has replaced it.
  const int generation = std::max(snapshot.roster().generation, first_generation_);
  const bool exactly = dispatcher_.has_planner() && generation == roster.generation;
  if (!has_begun) first_generation_ = roster.generation;
  const bool has_new_lead = std::exchange(lead_, roster.ids[0]) != roster.ids[0] || dispatcher_.needs_planner();
  planners_ += exactly && !has_new_lead ? 0 : 1;
  if (exactly && failed_run_) dispatcher_.rewind(snapshot.values(), history_.journal());
  dispatcher_.note_new_workers();
  uplink_.attach(!exactly ? dispatcher_.start_afresh() : (has_new_lead ? dispatcher_.hand_over() : -1));
  if (has_begun) restore(exactly);
  uplink_.report(wire::Milestone::Restored);
  replay(exactly);
  // On other nodes some pieces have lost their copy. And a script that skips bad batches should not replay the same
  // steps for each.
  const bool has_moved = std::exchange(ids_, roster.ids) != roster.ids;
  if (has_begun && (!exactly || has_moved || failed_run_)) history_.take_snapshot(dispatcher_.holdings());
  uplink_.await_runs(0);
  uplink_.report(wire::Milestone::Replayed);
  uplink_.settle();
}

void Session::retract(const wire::FailureT& failure) {
  RunFailure news(failure);
  if (failed_run_) news.uploads = std::move(failed_run_->uploads);
  for (const Journal::Entry& entry : history_.retract(failure.run)) {
    if (const auto* ran = std::get_if<Journal::Ran>(&entry)) {
      for (const auto& [index, upload] : ran->order.uploads) news.uploads[ran->order.inputs[index]] = upload;
    } else if (const auto* saving = std::get_if<Journal::Saving>(&entry)) {
      if (const auto writer = find_writer(saving->save))
        writer->abandon("a step before it has failed: " + failure.text);
    } else if (const auto* released = std::get_if<Journal::Released>(&entry)) {
      for (const Handle handle : released->handles) release(handle);
    } else if (std::holds_alternative<Journal::Forgot>(entry)) {
      history_.record(entry);
    }
  }
  failed_run_ = std::move(news);
}

void Session::restore(bool exactly) {
  const Snapshot& snapshot = history_.snapshot();
  const Roster& roster = uplink_.roster();
  if (exactly) {
    for (int rank = 0; rank < roster.ranks(); ++rank)
      uplink_.send_to_rank(Message(snapshot.restore_on(rank, roster), rank));
  } else {
    FillOrders orders(roster);
    for (const auto& [handle, held] : snapshot.values()) {
      const Stored stored = snapshot.stored(handle);
      const Holdings::Held parked{held.type, spread_over(roster.ranks(), stored), held.weight, true};
      orders.add(handle, parked, stored);
      dispatcher_.note_restored(handle, parked);
    }
    for (auto& [node, order] : orders.by_node()) uplink_.send(node, Message(std::move(order)));
  }
  uplink_.look_up("");
}

void Session::replay(bool exactly) {
  history_.journal().for_each([&](const Journal::Entry& entry) {
    if (const auto* saw = std::get_if<Journal::Saw>(&entry)) {
      uplink_.await_runs(0);
      const Terms terms = dispatcher_.read(saw->handle, exactly ? saw->value : dispatcher_.holdings().at(saw->handle));
      require(std::ranges::equal(arithmetic_.combine(saw->value.type, terms).bytes, saw->bytes),
              "the replay changed a shape that the script has already seen. Rounding has changed which elements an op "
              "such as nonzero selects. Restart from the script's own checkpoint.");
    } else if (const auto* saving = std::get_if<Journal::Saving>(&entry)) {
      const auto writer = find_writer(saving->save);
      if (writer && !exactly) dispatcher_.reduce(writer->handles());
      if (writer) writer->begin(exactly ? *saving->values : dispatcher_.holdings().of(writer->handles()));
    } else if (exactly) {
      dispatcher_.repeat(entry);
    } else if (const auto* parked = std::get_if<Journal::Parked>(&entry)) {
      dispatcher_.park({*parked});
    } else if (const auto* ran = std::get_if<Journal::Ran>(&entry)) {
      if (ran->order.program->segment >= 0) dispatcher_.run(ran->order);
    } else if (const auto* released = std::get_if<Journal::Released>(&entry)) {
      dispatcher_.release(released->handles);
    } else {
      dispatcher_.forget(std::get<Journal::Forgot>(entry).segments);
    }
  });
}

Order Session::prepare(std::shared_ptr<const Program> program, std::vector<Input> inputs, std::vector<Scalar> scalars,
                       const MathMode& math) {
  Order order{.program = std::move(program), .scalars = std::move(scalars), .math = math};
  const std::lock_guard lock(mutex_);
  order.run = dispatcher_.next_run();
  for (Input& input : inputs) {
    auto* upload = std::get_if<Upload>(&input);
    if (upload != nullptr) order.uploads[order.inputs.size()] = std::move(*upload);
    order.inputs.push_back(upload != nullptr ? next_handle_++ : std::get<Handle>(input));
  }
  order.outputs.resize(order.program->outputs.size());
  std::iota(order.outputs.begin(), order.outputs.end(), next_handle_);
  next_handle_ += std::ssize(order.outputs);
  return order;
}

Session::Ran Session::run(const Order& order, const Uplink::Locate& locate) try {
  if (computes()) uplink_.note_lines(order.run, locate);
  Ran ran = use([&] {
    history_.replace_changing_files(dispatcher_.holdings());
    return Ran{dispatcher_.run(order), planners_};
  });
  report_unsplit_ops(*ran.plan, locate);
  if (order.program->ends_step()) ScriptTimes::of_process().end_step();
  if (computes()) use([&] { history_.consider_snapshot(dispatcher_.holdings(), order.program->ends_step()); });
  return ran;
} catch (const RunFailure&) {
  uplink_.void_runs_from(order.run);
  throw;
}

void Session::report_unsplit_ops(const KnownPlan& plan, const Uplink::Locate& locate) {
  for (const wire::UnsplitT& op : plan.unsplit) {
    if (!reported_ops_.insert(op.name).second) continue;
    wire::NoticeT notice;
    notice.text = concat(op.name, " has no sharding rule, so every rank runs it whole. It is forecast to take ",
                         std::fixed, std::setprecision(2), op.seconds * 1e3, " ms of a run's ", plan.seconds * 1e3,
                         " ms, and was recorded at ", locate(op.origin));
    uplink_.tell_launcher(Message(std::move(notice)));
  }
}

std::optional<Terms> Session::read(Handle handle, bool gives_shape) try {
  return use([&] {
    const Holdings::Held& held = dispatcher_.holdings().at(handle);
    Terms terms = dispatcher_.read(handle, held);
    if (!gives_shape) return terms;
    const Blob whole = arithmetic_.combine(held.type, terms);
    history_.record(Journal::Saw{handle, held, {whole.bytes.begin(), whole.bytes.end()}});
    return Terms{{whole}};
  });
} catch (const Uplink::Overdue&) {
  return std::nullopt;
}

void Session::release(Handle handle) {
  const std::lock_guard lock(release_mutex_);
  released_.push_back(handle);
}

void Session::retain(Handle handle) {
  const std::lock_guard lock(release_mutex_);
  retained_.insert(handle);
}

bool Session::has_joined() try {
  uplink_.newest_roster();
  return true;
} catch (const Error&) {
  return false;
}

void Session::spare_script() { uplink_.tell_launcher(Message(wire::SpareT())); }

void Session::synchronize() {
  use([&] { uplink_.await_runs(0); });
  uplink_.report_traffic();
}

int64_t Session::held_bytes() {
  const std::vector<int64_t> by_rank = use([&] { return dispatcher_.holdings().bytes(ranks_); });
  return std::reduce(by_rank.begin(), by_rank.end());
}

std::optional<Handle> Session::load(DType dtype, const StoredPtr& stored) {
  return use([&]() -> std::optional<Handle> {
    const TensorType type{dtype, stored->type.shape};
    for (const Stored::Part& part : stored->parts) part.file->require_unchanged();
    if (!dispatcher_.reads_in_place(*stored, dtype) &&
        !dispatcher_.has_room_for(piece_bytes(type, spread_over(ranks_, *stored), 0)))
      return std::nullopt;
    dispatcher_.park({{next_handle_++, {type}, {{}, stored}}});
    return next_handle_ - 1;
  });
}

std::optional<std::vector<Handle>> Session::decode(const std::vector<std::pair<Shape, Blob>>& images) {
  return use([&]() -> std::optional<std::vector<Handle>> {
    std::vector<Journal::Parked> values;
    std::vector<Handle> handles;
    std::vector<int64_t> by_rank(ranks_);
    for (const auto& [shape, file] : images) {
      by_rank[handles.size() % by_rank.size()] += product(shape);
      values.push_back({handles.emplace_back(next_handle_++), {{DType::kUInt8, shape}}, {file}});
    }
    if (!dispatcher_.has_room_for(std::ranges::max(by_rank))) return std::nullopt;
    dispatcher_.park(std::move(values));
    return handles;
  });
}

std::vector<std::string> Session::digest(const std::vector<std::shared_ptr<const UserFile>>& files) {
  return use([&] {
    const size_t ranks = std::min<size_t>(ranks_, files.size());
    std::vector<wire::DigestT> orders(ranks);
    for (size_t index = 0; index < files.size(); ++index)
      orders[index % ranks].files.push_back(std::make_unique<wire::FileIdentityT>(files[index]->identity()));
    for (int rank = 0; wire::DigestT & order : orders) uplink_.send_to_rank(Message(std::move(order), rank++));
    std::vector<std::string> digests(files.size());
    for (const Message& answer : uplink_.await_answers(ranks)) {
      for (size_t index = answer.rank(); index < files.size(); index += ranks)
        digests[index] = answer.as<wire::DigestedT>()->sha256.at(index / ranks);
    }
    return digests;
  });
}

std::shared_ptr<CheckpointWriter> Session::save(CheckpointWriter::Request request, const std::vector<Handle>& handles) {
  return use([&] {
    dispatcher_.reduce(handles);
    const Journal::Saving entry{next_save_++,
                                std::make_shared<std::vector<Holdings::Held>>(dispatcher_.holdings().of(handles))};
    auto writer = std::make_shared<CheckpointWriter>(entry.save, std::move(request), handles, uplink_,
                                                     ticket_.settings.recovery.timeout);
    {
      const std::lock_guard lock(writers_mutex_);
      std::erase_if(writers_, [](const auto& each) { return each.second.expired(); });
      writers_[entry.save] = writer;
    }
    writer->begin(*entry.values);
    history_.record(entry);
    history_.keep_journal_for(writer);
    return writer;
  });
}

std::shared_ptr<CheckpointWriter> Session::find_writer(int64_t save) {
  const std::lock_guard lock(writers_mutex_);
  return writers_.contains(save) ? writers_[save].lock() : nullptr;
}

LoaderLinks& Session::loaders() {
  const std::lock_guard lock(writers_mutex_);
  if (loaders_) return *loaders_;
  return loaders_.emplace(std::shared_ptr<Uplink>(shared_from_this(), &uplink_),
                          ticket_.settings.recovery.max_restarts > 0);
}

void Session::fetch_batch(const Stored& stored, std::span<std::byte> into) {
  const wire::RosterT terms = uplink_.newest_roster();
  std::vector<Stored::Copy> copies = stored.parts.at(0).copies;
  std::ranges::stable_partition(copies, [&](const auto& copy) { return std::ranges::count(terms.ids, copy.node) > 0; });
  const std::lock_guard lock(batches_mutex_);
  if (!batches_) batches_.emplace(Secret::from_bytes(terms.key, terms.job), terms.timeout);
  for (const Stored::Copy& copy : copies) {
    try {
      return batches_->read(concat(copy.endpoint), copy.name, copy.offset, into);
    } catch (const Error& error) {
      require(&copy != &copies.back(), "a batch cannot be fetched: ", error.what());
    }
  }
}

bool Session::pass_on_correction() {
  const std::optional<Message> hardware = uplink_.take_correction();
  if (hardware) use([&] { dispatcher_.correct(*hardware); });
  return hardware.has_value();
}

std::shared_ptr<const KnownPlan> Session::plan_step(const StepTrace& trace) {
  return use([&] { return dispatcher_.plan_step(trace); });
}

std::optional<wire::DescriptionT> Session::describe(int plan, bool with_page) {
  return use([&] { return dispatcher_.describe(plan, with_page); });
}

void Session::forget(const std::vector<int64_t>& segments) {
  use([&] { dispatcher_.forget(segments); });
}

bool Session::workers_have(const std::string& op) {
  if (!computes() || is_aten(op)) return computes();
  return use([&] {
    if (!workers_have_.contains(op)) workers_have_.emplace(op, uplink_.look_up(op));
    return workers_have_.at(op);
  });
}

void Session::note_host_op(const std::string& name) {
  wire::HostOpT op;
  op.name = name;
  uplink_.tell_launcher(Message(std::move(op)));
}

}  // namespace meshwright
