#include "planner/explain/memory_breakdown.h"

#include <algorithm>

namespace meshwright {
namespace {

const char* kind_of(const StepAnalysis& analysis, ValueId value) {
  const Provenance& origin = analysis.provenance[value];
  const Step::Place& place = analysis.step.places[origin.maker];
  if (origin.weight) return "weights";
  if (place.slot >= 0) {
    const Step::Slot& slot = analysis.step.slots[place.slot];
    return slot.written ? "optimizer state" : "inputs and buffers";
  }
  if (!origin.from_gradient) return "activations";
  return analysis.graph().ops[origin.maker].backward ? "gradients" : "optimizer state";
}

// h.11.mlp becomes h.*.mlp.
std::string with_stars(std::string path) {
  for (size_t start = 0, end = 0; (end = path.find('.', start)) != std::string::npos; start = end + 1) {
    if (end == start || path.find_first_not_of("0123456789", start) < end) continue;
    path.replace(start, end - start, 1, '*');
    end = start + 1;
  }
  return path;
}

template <class Items>
void largest_first(Items& items, auto bytes) {
  std::ranges::stable_sort(items, std::greater(), bytes);
}

}  // namespace

std::vector<Contents> break_down_memory(const Choice& choice) {
  const StepAnalysis& analysis = *choice.decisions.analysis;
  const SegmentPlan& segment = *std::ranges::max_element(choice.plan.segments, {}, &SegmentPlan::peak_bytes);
  const auto footprint = std::ranges::max_element(segment.footprints, {}, &Footprint::total);
  const Plan& plan = segment.plan;
  const Stage& stage = plan.stages[footprint - segment.footprints.begin()];
  auto is_here = [&](BufferId id) {
    const Buffer& buffer = plan.buffers[id];
    return stage.mesh.contains(buffer.mesh.first) && buffer.block >= 0 && buffer.sole_rank() <= stage.mesh.first;
  };

  // A block goes by the input that it is, or else by the output that it becomes, or else by its first buffer.
  std::map<int, std::pair<ValueId, const char*>> allocations;
  for (const Binding& input : plan.inputs) {
    if (is_here(input.buffer)) allocations[plan.buffers[input.buffer].block].first = segment.values[input.buffer];
  }
  size_t output = 0;
  for (const Step::Place& place : analysis.step.places) {
    if (place.part != &segment - choice.plan.segments.data() || place.slot < 0 || place.is_input) continue;
    const BufferId id = plan.outputs[output++].buffer;
    const Step::Slot& slot = analysis.step.slots[place.slot];
    const char* kind =
        slot.weight ? "weights" : (slot.gradient ? "gradients" : (slot.born ? "optimizer state" : nullptr));
    if (is_here(id) && footprint->at_peak[plan.buffers[id].block])
      allocations.try_emplace(plan.buffers[id].block, segment.values[id], kind);
  }
  for (BufferId id = 0; id < std::ssize(plan.buffers); ++id) {
    if (is_here(id) && footprint->at_peak[plan.buffers[id].block])
      allocations.try_emplace(plan.buffers[id].block, segment.values[id], nullptr);
  }

  const std::vector<int> modules = owning_modules(analysis.step, analysis.provenance);
  std::map<std::string, std::map<int, int64_t>> by_kind;
  int64_t rest = footprint->own;
  for (const auto& [block, allocation] : allocations) {
    const auto [value, kind] = allocation;
    const int64_t bytes = stage.blocks[block].bytes * stage.blocks[block].copies;
    by_kind[kind == nullptr ? kind_of(analysis, value) : kind][modules[analysis.provenance[value].maker]] += bytes;
    rest -= bytes;
  }
  std::vector<Contents> breakdown = {{"scratch and transfers", rest}, {"held outside the step", footprint->others}};
  for (const auto& [kind, by_module] : by_kind) {
    Contents& contents = breakdown.emplace_back(Contents{kind});
    std::map<std::string, int64_t> by_path;
    for (const auto& [module, bytes] : by_module) {
      contents.bytes += bytes;
      const std::string path = module < 0 ? "" : analysis.graph().modules[module].path;
      if (!path.empty()) by_path[with_stars(path)] += bytes;
    }
    contents.modules.assign(by_path.begin(), by_path.end());
    largest_first(contents.modules, &std::pair<std::string, int64_t>::second);
  }
  std::erase_if(breakdown, [](const Contents& contents) { return contents.bytes <= 0; });
  largest_first(breakdown, &Contents::bytes);
  return breakdown;
}

}  // namespace meshwright
