#include "planner/lowering/growth.h"

#include <set>

#include "ir/strides.h"
#include "ops/layouts.h"

namespace meshwright {

void grow_in_place(Draft& draft, const std::vector<GraphInput>& inputs) {
  std::set<BufferId> may_grow;
  for (size_t index = 0; index < inputs.size(); ++index) {
    const GraphInput& input = inputs[index];
    if (input.source == GraphInput::Source::kResident && !input.kept && !input.weight)
      may_grow.insert(draft.plan.inputs[index].buffer);
  }
  const std::vector<bool> is_output = draft.are_outputs();
  const std::vector<BufferId> owners = draft.owners();
  for (const Binding& output : draft.plan.outputs) may_grow.erase(owners[output.buffer]);
  for (Draft::Task& task : draft.tasks) {
    Compute* compute = task.compute();
    if (compute == nullptr || !ops::is<ops::Cat>(compute->op) || compute->op.inputs.size() != 2) continue;
    Op& op = compute->op;
    Buffer& old = draft.plan.buffers[op.inputs[0]];
    Buffer& grown = draft.plan.buffers[op.outputs[0]];
    const int64_t dim = ops::Cat{{op}}.dim(grown.type.shape.size());
    auto divides_length = [&](const Sbp& state) { return state.is_split() && state.dim == dim; };
    if (!is_output[op.outputs[0]] || old.type.dtype != grown.type.dtype || old.layout != grown.layout ||
        std::ranges::any_of(grown.layout, divides_length) || may_grow.erase(op.inputs[0]) == 0)
      continue;
    op.name = ops::Append::kName;
    op.args = {TensorArg{}, TensorArg{}, dim};
    compute->view = true;
    compute->seconds /= static_cast<double>(grown.type.shape[dim]);
    // With a gap, so that no view takes the length and what lies outside it for one dimension.
    Shape room = grown.largest_shape(1);
    ++room[dim];
    if (!same_strides(grown.largest_shape(1), dense_strides(room), {})) old.strides = dense_strides(room);
  }
}

}  // namespace meshwright
