#include "client/session.h"

#include <algorithm>
#include <numeric>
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

Session::Session(Ticket ticket, Combine combine)
    : ticket_(std::move(ticket)),
      combine_(std::move(combine)),
      ranks_(ticket_.ranks),
      dispatcher_(uplink_, ticket_,
                  {[this](const Journal::Entry& entry) {
                     if (!catching_up_) history_.record(entry);
                   },
                   [this] { return !catching_up_ && catch_up(); }}) {
  uplink_.open(ticket_.link, [this] {
    recovery_.post([this] {
      try {
        const std::lock_guard lock(mutex_);
        catch_up();
      } catch (const Error&) {  // The script meets it at its next call.
        return;
      }
    });
  });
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
  planners_ += exactly ? 0 : 1;
  if (exactly && failed_run_) dispatcher_.rewind(snapshot.values(), history_.journal());
  dispatcher_.note_new_workers();
  uplink_.attach(exactly ? -1 : dispatcher_.start_afresh());
  if (has_begun) {
    for (int rank = 0; exactly && rank < roster.ranks(); ++rank)
      uplink_.send_to_rank(Message(snapshot.restore_on(rank), rank));
    if (!exactly) restore_elsewhere();
    uplink_.look_up("");
  }
  uplink_.report(wire::Milestone::Restored);
  replay(exactly);
  // A script that skips bad batches should not replay the same steps for each.
  if (has_begun && (!exactly || failed_run_)) history_.take_snapshot(dispatcher_.holdings());
  uplink_.await_runs(0);
  uplink_.report(wire::Milestone::Replayed);
  uplink_.settle();
}

void Session::retract(const wire::FailureT& failure) {
  RunFailure news(failure);
  if (failed_run_) news.uploads = std::move(failed_run_->uploads);
  for (const Journal::Entry& entry : history_.retract(failure.run)) {
    if (const auto* ran = std::get_if<Journal::Ran>(&entry)) {
      for (const auto& [index, whole] : ran->order.uploads) news.uploads[ran->order.inputs[index]] = whole;
    } else if (const auto* released = std::get_if<Journal::Released>(&entry)) {
      for (const Handle handle : released->handles) release(handle);
    } else if (std::holds_alternative<Journal::Forgot>(entry)) {
      history_.record(entry);
    }
  }
  failed_run_ = std::move(news);
}

void Session::restore_elsewhere() {
  const Snapshot& snapshot = history_.snapshot();
  for (const auto& [handle, held] : snapshot.values()) {
    const Terms terms =
        join_pieces(held.type, held.placement, uplink_.gather(snapshot.recall(handle, uplink_.roster())));
    dispatcher_.park(handle, held.type, held.weight, combine_(held.type, terms));
  }
}

void Session::replay(bool exactly) {
  history_.journal().for_each([&](const Journal::Entry& entry) {
    if (const auto* saw = std::get_if<Journal::Saw>(&entry)) {
      const Terms terms = dispatcher_.read(saw->handle, exactly ? saw->value : dispatcher_.holdings().at(saw->handle));
      require(std::ranges::equal(combine_(saw->value.type, terms).bytes, saw->bytes),
              "the replay changed a shape that the script has already seen. Rounding has changed which elements an op "
              "such as nonzero selects. Restart from the script's own checkpoint.");
    } else if (exactly) {
      dispatcher_.repeat(entry);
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
    auto* whole = std::get_if<Blob>(&input);
    if (whole != nullptr) order.uploads[order.inputs.size()] = std::move(*whole);
    order.inputs.push_back(whole != nullptr ? next_handle_++ : std::get<Handle>(input));
  }
  order.outputs.resize(order.program->outputs.size());
  std::iota(order.outputs.begin(), order.outputs.end(), next_handle_);
  next_handle_ += std::ssize(order.outputs);
  return order;
}

Session::Ran Session::run(const Order& order, Uplink::Locate locate) try {
  if (computes()) uplink_.note_lines(order.run, std::move(locate));
  Ran ran = use([&] { return Ran{dispatcher_.run(order), planners_}; });
  if (computes()) use([&] { history_.consider_snapshot(dispatcher_.holdings(), order.program->ends_step()); });
  return ran;
} catch (const RunFailure&) {
  uplink_.void_runs_from(order.run);
  throw;
}

Terms Session::read(Handle handle, bool gives_shape) {
  return use([&] {
    const Holdings::Held& held = dispatcher_.holdings().at(handle);
    Terms terms = dispatcher_.read(handle, held);
    if (!gives_shape) return terms;
    const Blob whole = combine_(held.type, terms);
    history_.record(Journal::Saw{handle, held, {whole.bytes.begin(), whole.bytes.end()}});
    return Terms{{whole}};
  });
}

void Session::release(Handle handle) {
  const std::lock_guard lock(release_mutex_);
  released_.push_back(handle);
}

void Session::retain(Handle handle) {
  const std::lock_guard lock(release_mutex_);
  retained_.insert(handle);
}

void Session::spare_script() { uplink_.tell_launcher(Message(wire::SpareT())); }

void Session::synchronize() {
  use([&] { uplink_.await_runs(0); });
}

int64_t Session::held_bytes() {
  const std::vector<int64_t> by_rank = use([&] { return dispatcher_.holdings().bytes(ranks_); });
  return std::reduce(by_rank.begin(), by_rank.end());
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
