#include "planner/stages/stages.h"

#include <algorithm>
#include <limits>
#include <tuple>

#include "autoparallel/cost/cost_model.h"

namespace meshwright {
namespace {

constexpr int kFree = -1;
constexpr double kEmptyStage = 1e200;

// Minimising the sum of this power of the stages' times is close to minimising the slowest, and also evens out the
// rest.
double eighth_power(double x) {
  const double fourth = x * x * x * x;
  return fourth * fourth;
}

const Module* pinned_module(const StepAnalysis& analysis, int op) {
  const int module = analysis.graph().ops[op].module;
  return module >= 0 && analysis.graph().modules[module].stage >= 0 ? &analysis.graph().modules[module] : nullptr;
}

int stage_of(const Step::Slot& slot, const Candidate& candidate) {
  return slot.keeps_stage ? candidate.stage_on(slot.now.mesh).value_or(kFree) : kFree;
}

// By position, with the stages of each lap numbered on from those of the last. They never descend.
std::vector<int> pins_of(const StepAnalysis& analysis, const ForwardOrder& forward_order, const Candidate& candidate) {
  std::vector<int> pins;
  const bool by_module =
      std::ranges::any_of(forward_order.positions, [&](auto& at) { return pinned_module(analysis, at.op) != nullptr; });
  int reached = 0;
  for (const ForwardOrder::Position& position : forward_order.positions) {
    int stage = kFree;
    if (const Module* module = pinned_module(analysis, position.op))
      stage = std::min(module->stage, candidate.stages - 1);
    for (const ValueId value : analysis.graph().ops[position.op].inputs) {
      if (by_module || value == kNoValue || !analysis.provenance[value].weight) continue;
      const int slot = analysis.step.places[analysis.provenance[analysis.provenance[value].root].maker].slot;
      if (slot >= 0) stage = stage_of(analysis.step.slots[slot], candidate);
    }
    while (stage != kFree && stage < reached) stage += candidate.stages;
    pins.push_back(stage < candidate.stages * candidate.laps ? stage : kFree);
    reached = std::max(reached, pins.back());
  }
  return pins;
}

Stages settle_slots(const StepAnalysis& analysis, const Candidate& candidate, Stages stages) {
  for (size_t index = 0; index < stages.size(); ++index) {
    if (analysis.step.places[index].slot < 0) continue;
    const Step::Slot& slot = analysis.step.slots[analysis.step.places[index].slot];
    stages[index] = slot.keeps_stage ? stage_of(slot, candidate) : stages[slot.first_port];
  }
  return stages;
}

// `cuts` holds the first position of each stage in each lap, but for the very first.
Stages stages_from(const ForwardOrder& forward_order, const std::vector<int>& cuts, const Candidate& candidate) {
  Stages stages;
  for (const int position : forward_order.position_of)
    stages.push_back(static_cast<int>(std::ranges::upper_bound(cuts, position) - cuts.begin()) % candidate.stages);
  return stages;
}

// A place where one stage may end and the next begin.
struct Gap {
  int position = 0;
  double seconds_before = 0;
  double crossing_bytes = 0;
  int least_stage = 0;  // The pins' bounds for the stage that ends here.
  int most_stage = 0;
};

// The narrowest between each two layers, and between each two differing pins. The first and last are the two ends.
std::vector<Gap> list_gaps(const ForwardOrder& forward_order, const std::vector<int>& pins, int stages) {
  const int count = static_cast<int>(pins.size());
  std::vector<int> next_pin(count + 1, stages - 1);
  for (int position = count; position-- > 0;)
    next_pin[position] = pins[position] == kFree ? next_pin[position + 1] : pins[position];
  std::vector<Gap> gaps = {{0, 0, 0, 0, next_pin[0] - 1}};
  int layers_left = forward_order.layers();
  bool layer_since = false;
  Gap gap;
  for (int position = 1; position < count; ++position) {
    const ForwardOrder::Position& before = forward_order.positions[position - 1];
    gap = {position, gap.seconds_before + before.seconds, forward_order.positions[position].crossing_bytes,
           std::max(gap.least_stage, pins[position - 1]), next_pin[position] - 1};
    layer_since = layer_since || before.layer;
    layers_left -= before.layer ? 1 : 0;
    const Gap& last = gaps.back();
    if ((layer_since && layers_left > 0) || gap.least_stage != last.least_stage || gap.most_stage != last.most_stage ||
        (pins[position] > 0 && gaps.size() == 1) || (layer_since && pins[position] != kFree)) {
      gaps.push_back(gap);
      layer_since = false;
    } else if (gaps.size() > 1 && !layer_since && gap.crossing_bytes < last.crossing_bytes) {
      gaps.back() = gap;
    }
  }
  gaps.push_back({count, gap.seconds_before + forward_order.positions.back().seconds, 0,
                  std::max(gap.least_stage, pins.back()), stages - 1});
  return gaps;
}

}  // namespace

int pinned_stages(const StepAnalysis& analysis, const ForwardOrder& forward_order) {
  const Module* highest = nullptr;
  for (const ForwardOrder::Position& position : forward_order.positions) {
    const Module* module = pinned_module(analysis, position.op);
    if (module == nullptr) continue;
    if (highest != nullptr && module->stage < highest->stage) {
      fail(module->pin, " puts '", module->path, "' on stage ", module->stage, ", but it runs after '", highest->path,
           "', which ", highest->pin, " puts on stage ", highest->stage, ". Stages must rise along the forward pass.");
    }
    highest = module;
  }
  return highest == nullptr ? 1 : highest->stage + 1;
}

Stages cut_stages(const StepAnalysis& analysis, const ForwardOrder& forward_order, const Candidate& candidate,
                  const Hardware& hardware) {
  const int stages = candidate.stages * candidate.laps;
  if (stages == 1 || forward_order.positions.empty())
    return settle_slots(analysis, candidate, Stages(analysis.graph().ops.size()));
  const std::vector<Gap> gaps = list_gaps(forward_order, pins_of(analysis, forward_order, candidate), stages);
  const CostModel costs(hardware, candidate.mesh(), 1);
  const double mean = gaps.back().seconds_before / stages;
  // The cuts fall between different pairs of ranks, and only some of those cross nodes.
  auto sending = [&](const Gap& gap, int from_stage) {
    if (gap.crossing_bytes == 0) return 0.0;
    auto first_rank = [&](int stage) { return candidate.mesh(stage % candidate.stages).first; };
    const Price price = costs.transfer(gap.crossing_bytes, first_rank(from_stage), first_rank(from_stage + 1));
    return price.busy + price.waiting / 2;
  };

  constexpr double kNever = std::numeric_limits<double>::infinity();
  std::vector<double> best(gaps.size(), kNever);
  best[0] = 0;
  std::vector<std::vector<size_t>> starts(stages, std::vector<size_t>(gaps.size()));
  for (int stage = 0; stage < stages; ++stage) {
    std::vector<double> next(gaps.size(), kNever);
    const double narrowness = static_cast<double>(candidate.axes[0]) / candidate.mesh(stage % candidate.stages).axes[0];
    for (size_t end = 0; end < gaps.size(); ++end) {
      if (stage < gaps[end].least_stage || stage > gaps[end].most_stage) continue;
      next[end] = best[end] + kEmptyStage;
      starts[stage][end] = end;
      for (size_t start = end; start-- > 0;) {
        const double work = narrowness * (gaps[end].seconds_before - gaps[start].seconds_before);
        if (eighth_power(work / mean) >= next[end]) break;
        if (best[start] >= next[end]) continue;
        const double total =
            best[start] + eighth_power((work + sending(gaps[start], stage - 1) + sending(gaps[end], stage)) / mean);
        if (total >= next[end]) continue;
        next[end] = total;
        starts[stage][end] = start;
      }
    }
    best = std::move(next);
  }
  std::vector<int> cuts(stages - 1);
  for (size_t stage = stages - 1, end = gaps.size() - 1; stage > 0; --stage) {
    end = starts[stage][end];
    cuts[stage - 1] = gaps[end].position;
  }
  return settle_slots(analysis, candidate, stages_from(forward_order, cuts, candidate));
}

Stages follow_inputs(const StepAnalysis& analysis, const Candidate& candidate) {
  const Graph& graph = analysis.graph();
  Stages stages(graph.ops.size(), kFree);
  for (size_t index = 0; index < graph.ops.size(); ++index) {
    const Op& op = graph.ops[index];
    if (const int slot = analysis.step.places[index].slot; slot >= 0)
      stages[index] = stage_of(analysis.step.slots[slot], candidate);
    if (stages[index] != kFree) continue;
    std::tuple<bool, bool, int64_t, int> best = {false, false, -1, 0};
    for (const ValueId value : op.inputs) {
      if (value == kNoValue || stages[analysis.provenance[value].maker] == kFree) continue;
      const Provenance& origin = analysis.provenance[value];
      const int stage = stages[origin.maker];
      const bool activation = origin.from_weight && analysis.classes.has_batch(index);
      const std::tuple claim = {origin.weight, activation, graph.values[value].elements(),
                                op.backward ? -stage : stage};
      if (claim <= best) continue;
      best = claim;
      stages[index] = stage;
    }
  }
  float_to_users(analysis, stages);
  return settle_slots(analysis, candidate, std::move(stages));
}

Stages draw_stages(const StepAnalysis& analysis, const ForwardOrder& forward_order, const Candidate& candidate,
                   std::mt19937_64& random) {
  std::vector<int> cuts;
  for (int position = 0; position < std::ssize(forward_order.positions); ++position) {
    if (forward_order.positions[position].layer) cuts.push_back(position + 1);
  }
  if (!cuts.empty()) cuts.pop_back();
  while (std::ssize(cuts) >= int64_t{candidate.stages} * candidate.laps)
    cuts.erase(cuts.begin() + static_cast<ptrdiff_t>(random() % cuts.size()));
  Stages stages = stages_from(forward_order, cuts, candidate);
  const bool scattered = std::ssize(cuts) + 1 < candidate.stages || random() % 3 == 0;
  for (int& stage : stages) {
    if (scattered && random() % 4 == 0) stage = static_cast<int>(random() % candidate.stages);
  }
  return settle_slots(analysis, candidate, std::move(stages));
}

}  // namespace meshwright
