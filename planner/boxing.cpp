#include "planner/boxing.h"

#include <algorithm>

namespace meshwright {
namespace {

class Boxer {
 public:
  Boxer(const Graph& graph, const CostModel& costs, Program& program)
      : graph_(graph), costs_(costs), program_(program), copies_(graph.values.size()) {}

  BufferId define(ValueId value, const Sbp& state) {
    program_.buffers.push_back({graph_.values[value], {state}});
    return copies_[value].emplace_back(static_cast<BufferId>(program_.buffers.size() - 1));
  }

  // Converts from whichever copy makes that cheapest, unless one already fits.
  BufferId obtain(ValueId value, const Sbp& wanted) {
    auto price = [&](BufferId copy) { return costs_.boxing(graph_.values[value], state_of(copy), wanted); };
    const BufferId source = std::ranges::min(copies_[value], {}, price);
    const std::optional<BoxingKind> kind = boxing_between(state_of(source), wanted, costs_.ranks());
    if (!kind) return source;
    const BufferId result = define(value, kind == BoxingKind::kAllReduce ? Sbp::broadcast() : wanted);
    program_.instructions.push_back({Boxing{*kind, 0, {{source, result}}}});
    return obtain(value, wanted);
  }

  // The copy that was made first, but a reduced one if there is any.
  BufferId settled(ValueId value) const {
    const auto reduced = std::ranges::find_if(copies_[value], [&](BufferId id) { return !state_of(id).is_partial(); });
    return reduced == copies_[value].end() ? copies_[value].front() : *reduced;
  }

  Sbp state_of(BufferId buffer) const { return program_.buffers[buffer].layout[0]; }

 private:
  const Graph& graph_;
  const CostModel& costs_;
  Program& program_;
  std::vector<std::vector<BufferId>> copies_;  // By value.
};

}  // namespace

Program insert_boxing(const Graph& graph, const Strategy& strategy, const Placements& placements,
                      const CostModel& costs) {
  Program program{Mesh{{costs.ranks()}}};
  Boxer boxer(graph, costs, program);
  std::vector<std::optional<Sbp>> endings(graph.outputs.size());
  for (size_t index = 0; index < graph.inputs.size(); ++index) {
    const GraphInput& input = graph.inputs[index];
    const BufferId buffer = boxer.define(input.value, placements[index].value_or(strategy.inputs[index]));
    program.inputs.push_back({buffer, input.weight, input.kept});
    if (input.successor >= 0) endings[input.successor] = strategy.inputs[index];
  }

  for (size_t index = 0; index < graph.ops.size(); ++index) {
    Op op = graph.ops[index];
    const Signature& signature = strategy.signatures[index];
    for (size_t i = 0; i < op.inputs.size(); ++i) {
      if (op.inputs[i] != kNoValue) op.inputs[i] = boxer.obtain(op.inputs[i], signature.inputs[i]);
    }
    for (size_t i = 0; i < op.outputs.size(); ++i) {
      if (op.outputs[i] != kNoValue) op.outputs[i] = boxer.define(op.outputs[i], signature.outputs[i]);
    }
    program.instructions.push_back({Compute{std::move(op)}});
  }

  for (size_t index = 0; index < graph.outputs.size(); ++index) {
    const GraphOutput& output = graph.outputs[index];
    BufferId buffer = endings[index] ? boxer.obtain(output.value, *endings[index]) : boxer.settled(output.value);
    if (output.weight && boxer.state_of(buffer).is_partial()) buffer = boxer.obtain(output.value, Sbp::broadcast());
    program.outputs.push_back({buffer, output.weight});
  }
  return program;
}

}  // namespace meshwright
