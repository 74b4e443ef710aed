#include "client/dispatch/dispatcher.h"

#include <algorithm>

#include "client/dispatch/script_times.h"
#include "comm/control/message_parts.h"

namespace meshwright {
namespace {

// Even the shortest plan takes about as much memory as so many moves.
constexpr int64_t kMovesOfAnyPlan = 20;
// Parked values leave so much of a device's memory free, for measuring it and for their own moves.
constexpr int64_t kUnparkedShare = 8;

bool shrinks(const Move& move) {
  auto total = [&](const Placement& at) {
    return Buffer{move.type, at.layout, at.mesh}.mean_bytes(1) * at.mesh.ranks();
  };
  return total(move.to) < total(move.from);
}

}  // namespace

template <class Wait>
auto Dispatcher::patiently(Wait wait) {
  for (;;) {
    try {
      return wait();
    } catch (const Uplink::Interrupted&) {
      if (!hooks_.resume()) throw;
    }
  }
}

Message Dispatcher::ask(Message request) {
  request.envelope.serial = next_serial_++;
  const auto start = ScriptTimes::Clock::now();
  Uplink::Answer answer = patiently([&] { return uplink_.ask(request); });
  ScriptTimes::of_process().set_aside(ScriptTimes::Cause::kNewPlans, ScriptTimes::Clock::now() - start);
  has_planner_ = true;
  needs_planner_ = false;
  for (Message& load : answer.loads) {
    const int plan = load.as<wire::LoadT>()->plan;
    next_plan_ = std::max(next_plan_, plan + 1);
    loads_[plan].push_back(std::move(load));
  }
  return std::move(answer.reply);
}

Dispatcher::PlanPtr Dispatcher::take_plan(const Message& reply) {
  if (const auto* refusal = reply.as<wire::NoRoomT>()) throw RunFailure(refusal->text);
  const auto& ready = *reply.as<wire::PlanReadyT>();
  if (ready.plan < 0) return nullptr;
  next_plan_ = std::max(next_plan_, ready.plan + 1);
  std::vector<wire::UnsplitT> unsplit;
  for (const auto& op : ready.unsplit) unsplit.push_back(*op);
  return std::make_shared<KnownPlan>(KnownPlan{ready.plan, ready.has_work, from_wire(ready.inputs),
                                               from_wire(ready.outputs), ready.spare_bytes, ready.memory_limit,
                                               loads_[ready.plan], Sizing::parse(ready.sizing), ready.has_range,
                                               ready.seconds, std::move(unsplit)});
}

Dispatcher::PlanPtr Dispatcher::plan_for(const Order& order, const std::vector<int64_t>& held_bytes) {
  const Program& program = *order.program;
  std::vector<Placement> placements(order.inputs.size());
  for (size_t index = 0; index < placements.size(); ++index) {
    if (order.uploads.contains(index)) continue;
    const Holdings::Held& held = holdings_.at(order.inputs[index]);
    if (!held.parked) placements[index] = held.placement;
  }
  const std::vector<Placement> key = order.sizes.empty() ? placements : outline_of(placements);
  auto find_among = [&](auto& plans) {
    const auto [first, last] = plans.equal_range(key);
    const auto found =
        std::find_if(first, last, [&](const auto& each) { return each.second->sizing.covers(order.sizes); });
    return found == last ? plans.end() : found;
  };
  const auto known = plans_.find(program.segment);
  if (known != plans_.end()) {
    const auto plan = find_among(known->second);
    if (plan != known->second.end() && plan->second->leaves_room_for(held_bytes)) return plan->second;
  }
  wire::PlanRequestT request;
  request.segment = program.segment;
  request.inputs = to_wire(placements);
  request.held_bytes = held_bytes;
  request.math = to_wire(order.math);
  request.sizing = program.sizing.flatten();
  request.sizes = order.sizes;
  const bool sends_graph = known == plans_.end() || unsent_graphs_.contains(program.segment);
  const Message reply = ask(Message(std::move(request), -1, sends_graph ? program.graph : Blob()));
  unsent_graphs_.erase(program.segment);
  auto& plans = plans_[program.segment];  // The planner has the graph now, even if it has found no plan.
  if (is_rewound_) throw Uplink::Interrupted();
  PlanPtr plan = take_plan(reply);
  for (auto stale = find_among(plans); stale != plans.end(); stale = find_among(plans)) plans.erase(stale);
  return plans.emplace(key, std::move(plan))->second;
}

Dispatcher::MovePlan Dispatcher::plan_for(const std::vector<Move>& moves) {
  if (const auto known = move_plans_.find(moves); known != move_plans_.end()) return known->second;
  if (planned_moves_ > most_moves_) {
    wire::ForgetT request;
    for (const auto& entry : move_plans_) request.moves.push_back(entry.second.plan->id);
    drop_plans(std::move(request));
    move_plans_.clear();
    planned_moves_ = 0;
  }
  const auto program = std::make_shared<Program>();
  for (const Move& each : moves) program->inputs.push_back({each.type, each.weight});
  program->outputs = program->inputs;
  PlanPtr plan = take_plan(ask(Message(to_wire(moves))));
  planned_moves_ += kMovesOfAnyPlan + std::ssize(moves);
  return move_plans_[moves] = {program, std::move(plan)};
}

Dispatcher::Outcome Dispatcher::run(const Order& order) {
  std::vector<int64_t> held_bytes = holdings_.bytes(uplink_.roster().ranks(), order.inputs);
  const PlanPtr plan = plan_for(order, held_bytes);
  const SizedRun sized(order, *plan);
  // What is moved stays where it has been put, so the next run finds it there.
  std::vector<Move> moves;
  std::vector<Handle> handles;
  for (size_t index = 0; index < order.inputs.size(); ++index) {
    if (order.uploads.contains(index)) continue;
    const Holdings::Held& held = holdings_.at(order.inputs[index]);
    if (held.placement == sized.plan.inputs[index] || read_again(order.inputs[index], sized.plan.inputs[index]))
      continue;
    moves.push_back({held.type, held.placement, sized.plan.inputs[index], order.program->inputs[index].weight});
    handles.push_back(order.inputs[index]);
  }
  if (!moves.empty()) {
    wire::MovePeakT news;
    news.plan = plan->id;
    news.bytes = move(moves, handles);
    uplink_.tell_launcher(Message(news));
  }
  commit(order, plan);
  if (plan->has_work && plan->id >= first_plan_) last_with_work_ = plan->id;
  return {plan, std::move(held_bytes)};
}

// Moving a table that the workers read in place would make a copy of it.
bool Dispatcher::read_again(Handle handle, const Placement& placement) {
  const auto source = read_in_place_.find(handle);
  if (source == read_in_place_.end() || source->second->parts[0].file->has_changed() ||
      std::ranges::any_of(placement.layout, &Sbp::is_partial))
    return false;
  Journal::Parked moved{handle, holdings_.at(handle), {{}, source->second}};
  moved.value.placement = placement;
  send(moved);
  note_parked(std::move(moved));
  return true;
}

// A value is held twice while it moves. If there is no room for that, they go in two lots: first those that shrink, or
// else every other one, so that each lot takes from all stages alike.
int64_t Dispatcher::move(const std::vector<Move>& moves, const std::vector<Handle>& handles) {
  const auto [program, plan] = plan_for(moves);
  if (is_rewound_) throw Uplink::Interrupted();
  const std::vector<int64_t> held_bytes = holdings_.bytes(uplink_.roster().ranks(), handles);
  if (plan->leaves_room_for(held_bytes)) {
    commit({next_run(), program, handles, {}, handles}, plan);
    return plan->peak_bytes(held_bytes);
  }
  if (moves.size() == 1) {
    if (offloads_ && move_by_disk(handles[0], moves[0])) return 0;
    throw RunFailure(concat("memory.limit leaves no room to move a value of ", moves[0].type, " from ",
                            moves[0].from.layout, " to ", moves[0].to.layout, ". Raise it by ",
                            (2 * moves[0].type.bytes() >> 20) + 1, "MiB."));
  }
  int64_t peak = 0;
  const bool by_size = std::ranges::any_of(moves, shrinks) && !std::ranges::all_of(moves, shrinks);
  for (const bool first : {true, false}) {
    std::vector<Move> lot;
    std::vector<Handle> moved;
    for (size_t index = 0; index < moves.size(); ++index) {
      if ((by_size ? shrinks(moves[index]) : index % 2 == 0) != first) continue;
      lot.push_back(moves[index]);
      moved.push_back(handles[index]);
    }
    peak = std::max(peak, move(lot, moved));
  }
  return peak;
}

// For a value that no device has room for, such as a table that new workers have found parked.
bool Dispatcher::move_by_disk(Handle handle, const Move& move) {
  if (std::ranges::any_of(move.to.layout, &Sbp::is_partial)) return false;
  Journal::Parked moved{handle, holdings_.at(handle)};
  if (computes_ && !(moved.source.stored = hooks_.shelve(handle, moved.value))) return false;
  moved.value.placement = move.to;
  apply(moved);
  holdings_.put(handle, moved.value);
  return true;
}

void Dispatcher::commit(const Order& order, const PlanPtr& plan) {
  patiently([&] { uplink_.await_runs(kRunsAhead - 1); });
  if (is_rewound_) throw Uplink::Interrupted();
  account_for(order, *plan);
  apply(Journal::Ran{order, plan});
}

void Dispatcher::account_for(const Order& order, const KnownPlan& known) {
  const SizedRun sized(order, known);
  const Program& program = sized.program;
  const KnownPlan& plan = sized.plan;
  for (size_t index = 0; index < order.inputs.size(); ++index) {
    const Program::Port& port = program.inputs[index];
    read_in_place_.erase(order.inputs[index]);
    if (!port.kept) {
      holdings_.remove(order.inputs[index]);
    } else if (order.uploads.contains(index)) {
      holdings_.put(order.inputs[index], {port.type, plan.inputs[index], port.weight});
    } else {
      holdings_.note_use(order.inputs[index], port.weight);
    }
  }
  for (size_t index = 0; index < order.outputs.size(); ++index)
    holdings_.put(order.outputs[index],
                  {program.outputs[index].type, plan.outputs[index], program.outputs[index].weight});
}

void Dispatcher::rewind(const Holdings::Values& snapshot, const Journal& journal) {
  is_rewound_ = true;
  holdings_ = {};
  for (const auto& [handle, held] : snapshot) holdings_.put(handle, held);
  journal.for_each([&](const Journal::Entry& entry) {
    if (const auto* ran = std::get_if<Journal::Ran>(&entry)) account_for(ran->order, *ran->plan);
    if (const auto* parked = std::get_if<Journal::Parked>(&entry)) holdings_.put(parked->handle, parked->value);
    if (const auto* released = std::get_if<Journal::Released>(&entry)) {
      for (const Handle handle : released->handles) holdings_.remove(handle);
    }
  });
}

void Dispatcher::release(std::vector<Handle> handles) {
  for (const Handle handle : handles) holdings_.remove(handle), read_in_place_.erase(handle);
  if (!handles.empty()) apply(Journal::Released{std::move(handles)});
}

void Dispatcher::forget(std::vector<int64_t> segments) {
  std::erase_if(segments, [&](int64_t segment) { return !plans_.contains(segment); });
  if (segments.empty()) return;
  wire::ForgetT request;
  for (const int64_t segment : segments) {
    if (!unsent_graphs_.contains(segment)) request.segments.push_back(segment);
    for (const auto& [placements, plan] : plans_[segment]) {
      if (plan && plan->id < first_plan_) request.moves.push_back(plan->id);  // Those are dropped by their numbers.
    }
  }
  drop_plans(std::move(request), segments);
  for (const int64_t segment : segments) {
    plans_.erase(segment);
    unsent_graphs_.erase(segment);
  }
}

void Dispatcher::drop_plans(wire::ForgetT request, std::vector<int64_t> segments) {
  Journal::Forgot forgot{std::move(segments)};
  forgot.plans = ask(Message(std::move(request))).as<wire::UnloadT>()->plans;
  for (const int plan : forgot.plans) {
    // Its graph is about as large.
    for (const Message& load : loads_[plan]) forgot.bytes += 2 * std::ssize(load.payload.bytes);
    loads_.erase(plan);
    if (last_with_work_ == plan) last_with_work_.reset();
  }
  apply(std::move(forgot));
}

Dispatcher::PlanPtr Dispatcher::plan_step(const StepTrace& trace) {
  if (std::ranges::any_of(trace.segments, [&](const auto& entry) { return entry.plan < first_plan_; })) return nullptr;
  PlanPtr first = take_plan(ask(Message(to_wire(trace))));
  for (size_t index = 0; first && index < trace.segments.size(); ++index)
    plans_.at(trace.segments[index].segment).clear();
  return first;
}

std::optional<wire::DescriptionT> Dispatcher::describe(int plan, bool with_page) {
  if (plan < first_plan_ && !last_with_work_) return std::nullopt;
  wire::DescribeT request;
  request.plan = plan < first_plan_ ? *last_with_work_ : plan;
  request.page = with_page;
  return *ask(Message(request)).as<wire::DescriptionT>();
}

bool Dispatcher::reads_in_place(const Stored& stored, DType dtype) const {
  return offloads_ && computes_ && stored.may_be_read_in_place(dtype);
}

bool Dispatcher::has_room_for(int64_t bytes) const {
  // A worker that offloads makes the room itself, and only needs it for a move.
  const int64_t held = offloads_ ? 2 * bytes : std::ranges::max(holdings_.bytes(uplink_.roster().ranks()));
  return held + bytes <= memory_bytes_ - memory_bytes_ / kUnparkedShare;
}

void Dispatcher::park(std::vector<Journal::Parked> values) {
  const int ranks = uplink_.roster().ranks();
  for (auto& [handle, value, source] : values) {
    value.parked = true;
    value.placement = source.stored ? spread_over(ranks, *source.stored)
                                    : Placement{{{1}, next_decoder_ = (next_decoder_ + 1) % ranks}, {Sbp::broadcast()}};
  }
  try {
    send_parked(values);
  } catch (const Error&) {
    Journal::Released unfinished;
    for (const Journal::Parked& parked : values) unfinished.handles.push_back(parked.handle);
    send(unfinished);
    throw;
  }
  for (Journal::Parked& parked : values) {
    const StoredPtr& stored = parked.source.stored;
    if (stored && reads_in_place(*stored, parked.value.type.dtype)) read_in_place_[parked.handle] = stored;
    note_parked(std::move(parked));
  }
}

void Dispatcher::note_parked(Journal::Parked parked) {
  if (parked.source.stored) parked.source.stored = hooks_.secure(parked.handle, parked.value, parked.source.stored);
  holdings_.put(parked.handle, parked.value);
  hooks_.record(parked);
}

void Dispatcher::send_parked(std::span<const Journal::Parked> values) {
  std::map<Handle, size_t> images;
  for (const auto& [handle, value, source] : values) {
    if (source.stored) {
      courier_.load(handle, value, *source.stored);
      continue;
    }
    wire::DecodeT order;
    order.handle = handle;
    order.shape = value.type.shape;
    uplink_.send_to_rank(Message(std::move(order), value.placement.mesh.first, source.whole));
    images.emplace(handle, images.size());
  }
  if (images.empty()) return;
  for (const Message& answer : uplink_.await_answers(images.size())) {
    const wire::DecodedT& decoded = *answer.as<wire::DecodedT>();
    require(decoded.problem.empty(), "image ", images.at(decoded.handle), " cannot be decoded: ", decoded.problem);
  }
}

void Dispatcher::reduce(const std::vector<Handle>& handles) {
  std::vector<Move> moves;
  std::vector<Handle> partial;
  for (const Handle handle : handles) {
    const Holdings::Held& held = holdings_.at(handle);
    if (std::ranges::none_of(held.placement.layout, &Sbp::is_partial)) continue;
    const Stored whole{held.type, {{whole_region(held.type.shape)}}};
    moves.push_back({held.type, held.placement, spread_over(uplink_.roster().ranks(), whole), held.weight});
    partial.push_back(handle);
  }
  if (!moves.empty()) move(moves, partial);
}

void Dispatcher::apply(const Journal::Entry& entry) {
  if (!computes_) return;
  send(entry);
  hooks_.record(entry);
}

void Dispatcher::repeat(const Journal::Entry& entry) {
  if (std::holds_alternative<Journal::Ran>(entry)) uplink_.await_runs(kRunsAhead - 1);
  send(entry);
}

void Dispatcher::send(const Journal::Entry& entry) {
  if (const auto* ran = std::get_if<Journal::Ran>(&entry)) {
    send_run(ran->order, *ran->plan);
  } else if (const auto* released = std::get_if<Journal::Released>(&entry)) {
    wire::ReleaseT release;
    release.handles = released->handles;
    uplink_.send_to_nodes(Message(std::move(release)));
  } else if (const auto* parked = std::get_if<Journal::Parked>(&entry)) {
    send_parked({parked, 1});
  } else if (const auto* forgot = std::get_if<Journal::Forgot>(&entry)) {
    wire::UnloadT unload;
    unload.plans = forgot->plans;
    for (const int plan : unload.plans) loaded_.erase(plan);
    uplink_.send_to_nodes(Message(std::move(unload)));
  }
}

void Dispatcher::send_run(const Order& order, const KnownPlan& plan) {
  const SizedRun sized(order, plan);
  const Program& program = sized.program;
  if (loaded_.insert(plan.id).second) {
    for (const Message& load : plan.loads) {
      const size_t last = uplink_.roster().node_of(load.rank() + load.as<wire::LoadT>()->ranks - 1);
      for (size_t node = uplink_.roster().node_of(load.rank()); node <= last; ++node) uplink_.send(node, load);
    }
  }
  std::vector<Blob> lent;
  const auto start = ScriptTimes::Clock::now();
  for (const auto& [index, upload] : order.uploads) {
    const Program::Port& port = program.inputs[index];
    courier_.upload(order.inputs[index], {port.type, sized.plan.inputs[index], port.weight}, upload, lent);
  }
  ScriptTimes::of_process().set_aside(ScriptTimes::Cause::kInputs, ScriptTimes::Clock::now() - start);
  if (program.segment >= 0) courier_.note_step();
  wire::RunT run;
  run.run = order.run;
  run.plan = plan.id;
  run.inputs = order.inputs;
  run.outputs = order.outputs;
  run.scalars = to_wire(order.scalars);
  run.math = to_wire(order.math);
  run.sizes = order.sizes;
  run.ends_step = program.ends_step();
  uplink_.note_run(order.run, plan.id, program.segment >= 0, std::move(lent));
  uplink_.send_to_nodes(Message(std::move(run)));
}

int Dispatcher::start_afresh() {
  has_planner_ = needs_planner_ = is_rewound_ = false;
  unsent_graphs_.clear();
  holdings_ = {};
  plans_.clear();
  move_plans_.clear();
  planned_moves_ = 0;
  loads_.clear();
  last_with_work_.reset();
  return first_plan_ = next_plan_;
}

int Dispatcher::hand_over() {
  needs_planner_ = true;
  for (const auto& entry : plans_) unsent_graphs_.insert(entry.first);
  last_with_work_.reset();
  return first_plan_ = next_plan_;
}

}  // namespace meshwright
