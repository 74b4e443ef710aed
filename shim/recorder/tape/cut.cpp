#include "shim/recorder/tape/cut.h"

#include <algorithm>
#include <unordered_map>

namespace meshwright {
namespace {

using Steps = std::unordered_map<const Node*, int>;

// The roots and their ancestors, in the order of recording, which `steps` then numbers.
std::vector<const Node*> collect(const std::vector<std::shared_ptr<Node>>& roots, Steps& steps) {
  std::vector<const Node*> nodes;
  auto reach = [&](const Node* node) {
    if (node != nullptr && steps.try_emplace(node).second) nodes.push_back(node);
  };
  for (const auto& root : roots) reach(root.get());
  for (size_t next = 0; next < nodes.size();) {  // The list grows meanwhile.
    for (const ValuePtr& input : nodes[next++]->inputs) reach(input ? input->producer.get() : nullptr);
  }
  std::ranges::sort(nodes, {}, [](const Node* node) { return node->note.sequence; });
  for (int step = 0; step < std::ssize(nodes); ++step) steps[nodes[step]] = step;
  return nodes;
}

// Timing costs no precision, so there the later word holds.
MathMode stricter(const MathMode& earlier, const MathMode& later) {
  return {.tf32_matmuls = earlier.tf32_matmuls && later.tf32_matmuls,
          .tf32_convolutions = earlier.tf32_convolutions && later.tf32_convolutions,
          .narrow_half_sums = earlier.narrow_half_sums && later.narrow_half_sums,
          .narrow_bfloat_sums = earlier.narrow_bfloat_sums && later.narrow_bfloat_sums,
          .times_convolutions = later.times_convolutions,
          .deterministic = earlier.deterministic || later.deterministic,
          .algorithms = std::max(earlier.algorithms, later.algorithms)};
}

void describe_inputs(Cut& cut) {
  std::unordered_map<int64_t, int> by_storage;
  for (int index = 0; index < std::ssize(cut.outputs); ++index) by_storage[cut.outputs[index]->written_to] = index;
  for (const ValuePtr& value : cut.inputs) {
    const bool is_placed = value->resident && !value->parked;
    Segment::Input input{value->geometry, is_placed ? GraphInput::Source::kResident : GraphInput::Source::kUpload,
                         value->weight, value.use_count() > 1};
    const auto next = by_storage.extract(value->replaced_in);
    if (next && cut.outputs[next.mapped()]->geometry->type() == value->geometry->type())
      input.successor = next.mapped();
    cut.segment.inputs.push_back(input);
  }
}

}  // namespace

Cut cut_out(std::vector<std::shared_ptr<Node>> nodes, const std::vector<std::weak_ptr<Value>>& pending,
            const std::function<bool(const ValuePtr&)>& keep) {
  Cut cut;
  Steps steps;
  std::unordered_map<const Value*, int> input_numbers;
  std::unordered_map<const Value*, int> inner_uses;
  steps.reserve(pending.size());
  inner_uses.reserve(pending.size());
  auto refer_to = [&](const ValuePtr& value) -> Segment::Ref {
    if (!value) return {};
    if (value->producer) {
      ++inner_uses[value.get()];
      return {steps.at(value->producer.get()), value->id.output};
    }
    const auto [entry, added] = input_numbers.try_emplace(value.get(), cut.inputs.size());
    if (added) cut.inputs.push_back(value);
    return {Segment::Ref::kInput, entry->second};
  };
  for (const Node* node : collect(nodes, steps)) {
    cut.math = cut.segment.steps.empty() ? node->math : stricter(cut.math, node->math);
    cut.segment.steps.push_back(node->call);
    cut.segment.scopes.push_back(node->scope);
    for (const ValuePtr& input : node->inputs) cut.segment.operands.push_back(refer_to(input));
    cut.scalars.insert(cut.scalars.end(), node->scalars.begin(), node->scalars.end());
    cut.notes.push_back(node->note);
  }

  for (auto entry = pending.rbegin(); entry != pending.rend(); ++entry) {
    const ValuePtr value = entry->lock();
    const auto step = value ? steps.find(value->producer.get()) : steps.end();
    if (step == steps.end() || value.use_count() == 1 + inner_uses[value.get()] || !keep(value)) continue;
    cut.segment.outputs.push_back({{step->second, value->id.output}, value->weight});
    cut.outputs.push_back(value);
  }
  // Once the recipes have gone, an input that nothing else refers to may be overwritten.
  nodes.clear();
  for (const ValuePtr& output : cut.outputs) output->producer.reset();
  describe_inputs(cut);
  return cut;
}

}  // namespace meshwright
