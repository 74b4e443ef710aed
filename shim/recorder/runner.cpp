#include "shim/recorder/runner.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <numeric>

namespace meshwright {
namespace {

// `meshwright plan` gives up on a repeat after so many updates of the weights.
constexpr int64_t kMostPlannedLaps = 16;
// Of the memory that the state leaves, so much may go to kept activations. Some of them will be broadcast.
constexpr int64_t kActivationShare = 4;
constexpr int64_t kSmallValuesShare = 1024;
// Until a step has shown better: a weight, its gradient, and Adam's two moments.
constexpr int64_t kStatePerWeight = 4;

bool shrinks(const Move& move) {
  auto total = [&](const Placement& at) {
    return Buffer{move.type, at.layout, at.mesh}.largest_bytes(1) * at.mesh.ranks();
  };
  return total(move.to) < total(move.from);
}

}  // namespace

Session& Runner::session() {
  if (failure_) fail(*failure_);
  if (!session_) session_ = std::make_shared<Session>(ticket_);
  return *session_;
}

void Runner::synchronize() {
  if (session_) session().synchronize();
}

// Unless a budget is pinned, activations are kept for a backward pass either all or hardly any. What is deferred is
// planned with that pass, within the limit, but what is kept is an input that no plan can do without.
int64_t Runner::activation_budget(int64_t wanted_bytes, bool under_autograd) {
  auto on_all_ranks = [&](int64_t bytes) { return std::min(bytes, INT64_MAX / ticket_.ranks()) * ticket_.ranks(); };
  if (ticket_.saved_activation_bytes >= 0) return on_all_ranks(ticket_.saved_activation_bytes);
  const int64_t memory = on_all_ranks(ticket_.memory_bytes);
  if (!under_autograd) return memory / kActivationShare;
  const int64_t room = (memory - state_bytes_.value_or(kStatePerWeight * Cell::all_weight_bytes())) / kActivationShare;
  return wanted_bytes <= room ? room : memory / kSmallValuesShare;
}

const PlanInfo& Runner::plan_for(PlanCache::Entry& entry, const Cut& cut, const std::vector<int64_t>& held_bytes) {
  std::vector<Placement> placements;
  for (const ValuePtr& input : cut.inputs)
    placements.push_back(input->resident ? input->resident->placement : Placement());
  const auto known = entry.plans.find(placements);
  if (known != entry.plans.end() && known->second.leaves_room_for(held_bytes)) return known->second;
  const bool is_new = entry.id > newest_sent_;
  const Graph graph = is_new ? build_graph(std::get<Segment>(*entry.key)) : Graph();
  if (is_new) newest_sent_ = entry.id;
  PlanInfo plan = session().plan(entry.id, is_new ? &graph : nullptr, placements, held_bytes);
  return entry.plans[placements] = std::move(plan);
}

// What is moved stays where it has been put, so the next run finds it there.
void Runner::move_inputs(const Cut& cut, const PlanInfo& plan) {
  std::vector<Move> moves;
  std::vector<Value::Resident*> values;
  for (size_t index = 0; index < cut.inputs.size(); ++index) {
    Value& input = *cut.inputs[index];
    if (!input.resident || input.resident->placement == plan.inputs[index]) continue;
    moves.push_back({input.geometry->type(), input.resident->placement, plan.inputs[index], input.weight});
    values.push_back(&*input.resident);
  }
  if (!moves.empty()) move(moves, values);
}

// A value is held twice while it moves. If there is no room for that, they go in two lots: first those that shrink, or
// else every other one, so that each lot takes from all stages alike.
void Runner::move(const std::vector<Move>& moves, const std::vector<Value::Resident*>& values) {
  std::vector<Handle> handles;
  std::vector<TensorType> types;
  for (const Value::Resident* value : values) handles.push_back(value->handle);
  for (const Move& each : moves) types.push_back(each.type);
  auto& plans = cache_.use(moves).plans;
  if (plans.empty()) plans[{}] = session().plan_moves(moves);
  if (const PlanInfo& plan = plans.begin()->second; plan.leaves_room_for(session().held_bytes(handles))) {
    handles = session().run(plan, handles, handles, types, {}, nullptr);
    for (size_t index = 0; index < values.size(); ++index) *values[index] = {session_, handles[index], moves[index].to};
    return;
  }
  require(moves.size() > 1, "memory.limit leaves no room to move a value of ", moves[0].type, " from ",
          moves[0].from.layout, " to ", moves[0].to.layout, ". Raise it by ", (2 * moves[0].type.bytes() >> 20) + 1,
          "MiB.");
  const bool by_size = std::ranges::any_of(moves, shrinks) && !std::ranges::all_of(moves, shrinks);
  for (const bool first : {true, false}) {
    std::vector<Move> lot;
    std::vector<Value::Resident*> moved;
    for (size_t index = 0; index < moves.size(); ++index) {
      if ((by_size ? shrinks(moves[index]) : index % 2 == 0) != first) continue;
      lot.push_back(moves[index]);
      moved.push_back(values[index]);
    }
    move(lot, moved);
  }
}

void Runner::run(Cut cut) try {
  Session& job = session();
  trim_cache();
  PlanCache::Entry& entry = cache_.use(std::move(cut.segment));
  const auto& segment = std::get<Segment>(*entry.key);
  const int64_t id = entry.id;
  std::vector<Handle> resident;
  for (const ValuePtr& input : cut.inputs) {
    if (input->resident) resident.push_back(input->resident->handle);
  }
  const std::vector<int64_t> held = job.held_bytes(resident);
  least_held_.resize(held.size(), INT64_MAX);
  std::ranges::transform(held, least_held_, least_held_.begin(), std::ranges::min);
  const PlanInfo& plan = plan_for(entry, cut, held);
  move_inputs(cut, plan);

  std::vector<Handle> consumed;
  std::vector<Handle> inputs;
  std::vector<StepTrace::Port> sources;
  for (int index = 0; index < std::ssize(cut.inputs); ++index) {
    Value& input = *cut.inputs[index];
    if (input.upload) {
      const Placement& placement = plan.inputs[index];
      input.resident = {session_, job.upload(input.geometry->type(), placement, *input.upload), placement};
      input.upload.reset();
    }
    inputs.push_back(input.resident.value().handle);
    sources.push_back(std::exchange(input.last_seen, {id, index}));
    ++input.runs;
    if (segment.inputs[index].kept) continue;
    consumed.push_back(inputs.back());
    input.resident.reset();
  }
  std::vector<TensorType> types;
  for (const ValuePtr& output : cut.outputs) types.push_back(output->geometry->type());
  auto locate = [sites = std::move(cut.sites)](int origin) { return sites.at(origin).describe(); };
  job.set_math(cut.math);
  const std::vector<Handle> outputs = job.run(plan, std::move(inputs), consumed, types, cut.scalars, std::move(locate));
  for (int index = 0; index < std::ssize(outputs); ++index) {
    cut.outputs[index]->resident = {session_, outputs[index], plan.outputs[index]};
    cut.outputs[index]->last_seen = {id, index, true};
  }

  if (plan.has_work) std::tie(last_plan_, last_segment_) = std::pair(plan.id, id);
  steps_.note_run(id, plan.id, sources);
  if (!last_plan_ || !std::ranges::any_of(segment.outputs, &Segment::Output::weight)) return;
  if (std::ranges::any_of(segment.scopes, &Scope::backward)) {
    const std::vector<int64_t> now = job.held_bytes();
    state_bytes_ = std::reduce(now.begin(), now.end());
  }
  end_lap();
} catch (const std::exception& error) {
  failure_ = error.what();
  throw;
}

void Runner::trim_cache() {
  const Evicted evicted = cache_.evict(last_segment_);
  if (evicted.segments.empty() && evicted.moves.empty()) return;
  session().forget(evicted);
  for (const int64_t segment : evicted.segments) steps_.forget(segment);
}

void Runner::end_lap() {
  std::optional<StepTrace> step = steps_.end_lap();
  if (step) step->held_bytes = least_held_;
  least_held_.clear();
  if (const std::optional<PlanInfo> first = step ? session().plan_step(*step) : std::nullopt) {
    for (const StepTrace::Entry& entry : step->segments) cache_.find(entry.segment)->plans.clear();
    if (first->has_work && !session().computes()) last_plan_ = first->id;
  }
  if (session().computes()) return;
  if (step) print_plan_and_exit(nullptr);
  if (steps_.laps() >= kMostPlannedLaps) print_plan_and_exit("it keeps changing");
}

std::optional<PlanDescription> Runner::describe_last_plan() {
  return last_plan_ ? std::optional(session().describe(*last_plan_)) : std::nullopt;
}

void Runner::print_plan(const char* why) {
  // A process that never used the device may be a child of the script's, and so keeps quiet.
  if (!session_ || session().computes()) return;
  std::fputs("meshwright: nothing was computed, and the script's reads got placeholder values.\n", stderr);
  const std::optional<PlanDescription> plan = describe_last_plan();
  if (why != nullptr) {
    std::fprintf(stderr, "meshwright: the script's step has not repeated, as %s. %s\n", why,
                 plan ? "This is its last plan." : "It ran no matmul, convolution or attention to plan.");
  }
  if (!plan) return;
  std::printf("The plan has %s\n", plan->summary.c_str());
  if (ticket_.purpose == Ticket::Purpose::kPrintDetails) std::printf("\n%s\n", plan->details.c_str());
  std::fflush(stdout);
}

void Runner::print_plan_and_exit(const char* why) {
  print_plan(why);
  std::_Exit(0);
}

}  // namespace meshwright
