#include "client/dispatch/dispatcher.h"

#include <algorithm>

#include "comm/control/message_parts.h"
#include "comm/control/shared_inputs.h"

namespace meshwright {
namespace {

// Even the shortest plan takes about as much memory as so many moves.
constexpr int64_t kMovesOfAnyPlan = 20;

bool shrinks(const Move& move) {
  auto total = [&](const Placement& at) {
    return Buffer{move.type, at.layout, at.mesh}.largest_bytes(1) * at.mesh.ranks();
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
  Uplink::Answer answer = patiently([&] { return uplink_.ask(request); });
  has_planner_ = true;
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
  return std::make_shared<KnownPlan>(KnownPlan{ready.plan, ready.has_work, from_wire(ready.inputs),
                                               from_wire(ready.outputs), ready.spare_bytes, ready.memory_limit,
                                               loads_[ready.plan]});
}

Dispatcher::PlanPtr Dispatcher::plan_for(const Order& order, const std::vector<int64_t>& held_bytes) {
  const Program& program = *order.program;
  std::vector<Placement> placements(order.inputs.size());
  for (size_t index = 0; index < placements.size(); ++index) {
    if (order.uploads.contains(index)) continue;
    const Holdings::Held& held = holdings_.at(order.inputs[index]);
    if (!held.parked) placements[index] = held.placement;
  }
  const auto known = plans_.find(program.segment);
  if (known != plans_.end()) {
    const auto plan = known->second.find(placements);
    if (plan != known->second.end() && plan->second->leaves_room_for(held_bytes)) return plan->second;
  }
  wire::PlanRequestT request;
  request.segment = program.segment;
  request.inputs = to_wire(placements);
  request.held_bytes = held_bytes;
  request.math = to_wire(order.math);
  const Message reply = ask(Message(std::move(request), -1, known == plans_.end() ? program.graph : Blob()));
  auto& plans = plans_[program.segment];  // The planner has the graph now, even if it has found no plan.
  if (is_rewound_) throw Uplink::Interrupted();
  return plans[placements] = take_plan(reply);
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
  // What is moved stays where it has been put, so the next run finds it there.
  std::vector<Move> moves;
  std::vector<Handle> handles;
  for (size_t index = 0; index < order.inputs.size(); ++index) {
    if (order.uploads.contains(index)) continue;
    const Holdings::Held& held = holdings_.at(order.inputs[index]);
    if (held.placement == plan->inputs[index]) continue;
    moves.push_back({held.type, held.placement, plan->inputs[index], order.program->inputs[index].weight});
    handles.push_back(order.inputs[index]);
  }
  if (!moves.empty()) {
    wire::MovePeakT news;
    news.plan = plan->id;
    news.bytes = move(moves, handles);
    uplink_.tell_launcher(Message(news));
  }
  commit(order, plan);
  if (plan->has_work) last_with_work_ = plan->id;
  return {plan->id, plan->has_work, std::move(held_bytes)};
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

void Dispatcher::commit(const Order& order, const PlanPtr& plan) {
  patiently([&] { uplink_.await_runs(kRunsAhead - 1); });
  if (is_rewound_) throw Uplink::Interrupted();
  account_for(order, *plan);
  apply(Journal::Ran{order, plan});
}

void Dispatcher::account_for(const Order& order, const KnownPlan& plan) {
  const Program& program = *order.program;
  for (size_t index = 0; index < order.inputs.size(); ++index) {
    const Program::Port& port = program.inputs[index];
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
    if (const auto* released = std::get_if<Journal::Released>(&entry)) {
      for (const Handle handle : released->handles) holdings_.remove(handle);
    }
  });
}

void Dispatcher::release(std::vector<Handle> handles) {
  for (const Handle handle : handles) holdings_.remove(handle);
  if (!handles.empty()) apply(Journal::Released{std::move(handles)});
}

void Dispatcher::forget(std::vector<int64_t> segments) {
  std::erase_if(segments, [&](int64_t segment) { return !plans_.contains(segment); });
  if (segments.empty()) return;
  wire::ForgetT request;
  request.segments = segments;
  drop_plans(std::move(request));
  for (const int64_t segment : segments) plans_.erase(segment);
}

void Dispatcher::drop_plans(wire::ForgetT request) {
  Journal::Forgot forgot{request.segments};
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

Terms Dispatcher::read(Handle handle, const Holdings::Held& value) {
  wire::FetchT fetch;
  fetch.handle = handle;
  std::vector<std::pair<size_t, Message>> requests;
  for (const int rank : originals_in(value.placement)) {
    fetch.bytes = product(piece_shape(value.type, value.placement, rank)) * item_size(value.type.dtype);
    requests.emplace_back(uplink_.roster().node_of(rank), Message(fetch, rank));
  }
  heap_.count(value.type.bytes());
  return join_pieces(value.type, value.placement, uplink_.gather(std::move(requests)));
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
    uplink_.send_to_ranks(Message(std::move(release)));
  } else if (const auto* forgot = std::get_if<Journal::Forgot>(&entry)) {
    wire::UnloadT unload;
    unload.plans = forgot->plans;
    for (const int plan : unload.plans) loaded_.erase(plan);
    uplink_.send_to_ranks(Message(std::move(unload)));
  }
}

void Dispatcher::send_run(const Order& order, const KnownPlan& plan) {
  const Program& program = *order.program;
  if (loaded_.insert(plan.id).second) {
    for (Message load : plan.loads) {
      for (int left = load.as<wire::LoadT>()->ranks; left > 0; --left, ++load.envelope.rank) uplink_.send_to_rank(load);
    }
  }
  std::vector<Blob> lent;
  for (const auto& [index, whole] : order.uploads) {
    const Program::Port& port = program.inputs[index];
    upload(order.inputs[index], port.type, plan.inputs[index], whole, port.weight, lent);
  }
  // What is read at every step fits the holes of the step before, which would only have to be faulted in again.
  if (program.segment >= 0) heap_.reset();
  wire::RunT run;
  run.run = order.run;
  run.plan = plan.id;
  run.inputs = order.inputs;
  run.outputs = order.outputs;
  run.scalars = to_wire(order.scalars);
  run.math = to_wire(order.math);
  run.ends_step = program.ends_step();
  uplink_.note_run(order.run, program.segment >= 0, std::move(lent));
  uplink_.send_to_ranks(Message(std::move(run)));
}

void Dispatcher::upload(Handle handle, const TensorType& type, const Placement& placement, const Blob& whole,
                        bool of_model, std::vector<Blob>& lent) {
  wire::UploadT upload;
  upload.handle = handle;
  upload.dtype = static_cast<uint8_t>(type.dtype);
  for (int rank = placement.mesh.first; placement.mesh.contains(rank); ++rank) {
    const Blob piece = cut_piece(type, placement, rank, whole);
    upload.shape = piece_shape(type, placement, rank);
    const std::optional<wire::SharedPlace> place = find_shared(piece.bytes);
    upload.shared = place ? std::make_unique<wire::SharedPlace>(*place) : nullptr;
    if (place) lent.push_back(piece);
    const int64_t bytes = place ? 0 : std::ssize(piece.bytes);
    for (upload.offset = 0; upload.offset < std::max<int64_t>(bytes, 1); upload.offset += kTensorPartBytes) {
      const int64_t part = std::min(bytes - upload.offset, kTensorPartBytes);
      uplink_.send_to_rank(Message(upload, rank, piece.part(upload.offset, part)));
      uplink_.pace(rank, part, of_model);
    }
  }
  if (of_model) heap_.count(type.bytes());
}

int Dispatcher::start_afresh() {
  has_planner_ = is_rewound_ = false;
  holdings_ = {};
  plans_.clear();
  move_plans_.clear();
  planned_moves_ = 0;
  loads_.clear();
  last_with_work_.reset();
  return first_plan_ = next_plan_;
}

void Dispatcher::park(Handle handle, const TensorType& type, bool weight, const Blob& whole) {
  const int ranks = uplink_.roster().ranks();
  Placement placement{{{ranks}}, {Sbp::broadcast()}};
  const auto dim = std::ranges::find_if(type.shape, [&](int64_t extent) { return extent >= ranks; });
  if (ranks > 1 && dim != type.shape.end() && type.elements() > 0)
    placement.layout[0] = Sbp::split(static_cast<int>(dim - type.shape.begin()), 1, *dim);
  std::vector<Blob> none;
  upload(handle, type, placement, whole, true, none);
  holdings_.put(handle, {type, std::move(placement), weight, true});
}

}  // namespace meshwright
