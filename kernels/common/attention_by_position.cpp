// Causal attention for a piece of the positions, on kernels that know only a mask which begins at the first.
//
// A run of queries sees all keys before it, and its own under the usual mask. Those two parts are computed apart, and
// merged by their log-sum-exp. Given the merged output and log-sum-exp, each part's gradients are terms of the whole's.
#include <ATen/ops/empty.h>
#include <ATen/ops/logaddexp.h>
#include <ATen/ops/zeros.h>

#include <list>

#include "kernels/common/allocator.h"
#include "kernels/common/attention.h"

namespace meshwright {
namespace {

constexpr int kPositions = ops::Attention::kPositions;

bool has_keys(size_t input) { return input == kKey || input == kValue; }
at::Tensor within(const at::Tensor& tensor, Run run) { return tensor.narrow(kPositions, run.start, run.length); }

// Some queries with some keys, as an op of its own whose operands are whole.
struct Part {
  Part(const KernelSpec& spec, const MakeKernel& make, Run own_queries, Run own_keys, bool causal)
      : queries(own_queries), keys(own_keys), op(ops::Attention{{spec.op}}.with_causal(causal)) {
    auto add = [&](Shape shape, DType dtype, Run run) {
      shape[kPositions] = run.length;
      buffers.push_back({{dtype, std::move(shape)}, Layout(1), {{1}}});
      return static_cast<BufferId>(buffers.size() - 1);
    };
    for (size_t index = 0; index < op.inputs.size(); ++index) {
      if (op.inputs[index] == kNoValue) continue;
      op.inputs[index] = add(spec.input_shape(index), spec.input(index).type.dtype, has_keys(index) ? keys : queries);
    }
    for (size_t index = 0; index < op.outputs.size(); ++index) {
      if (op.outputs[index] == kNoValue) continue;
      const Run run = ops::Attention{{op}}.is_backward() && has_keys(index) ? keys : queries;
      op.outputs[index] = add(spec.output_shape(index), spec.output(index).type.dtype, run);
    }
    kernel = make({buffers, op, {}, spec.target});
  }

  Tensors run(const Tensors& inputs, Scalars scalars) const {
    Tensors own;
    for (const at::Tensor& input : inputs)
      own.push_back(input.defined() ? within(input, has_keys(own.size()) ? keys : queries) : input);
    return kernel(own, scalars);
  }

  Run queries;  // Within the piece.
  Run keys;
  Op op;
  std::vector<Buffer> buffers;
  Kernel kernel;
};

// The parts of one run follow each other.
using Parts = std::list<Part>;

at::ScalarType wide(const at::Tensor& tensor) { return at::promote_types(tensor.scalar_type(), at::kFloat); }

Tensors forward(const Parts& parts, const Tensors& in, Scalars scalars) {
  Shape shape = in[kQuery].sizes().vec();
  shape.back() = in[kValue].size(3);
  const at::Tensor output = at::empty(shape, in[kQuery].options());
  shape.pop_back();
  const at::Tensor log_sum = at::empty(shape, in[kQuery].options().dtype(wide(output)));
  const Steering into_scratch;
  for (const Part& part : parts) {
    Tensors made = part.run(in, scalars);
    const at::Tensor own_output = within(output, part.queries);
    const at::Tensor own_log_sum = within(log_sum, part.queries);
    if (part.keys.start > 0) {
      const at::Tensor both = at::logaddexp(own_log_sum, made[1]);
      auto share = [&](const at::Tensor& of_part) { return of_part.sub(both).exp_().unsqueeze(3); };
      made = {own_output.mul(share(own_log_sum)).addcmul_(made[0], share(made[1])), both};
    }
    own_output.copy_(made[0]);
    own_log_sum.copy_(made[1]);
  }
  return {output, log_sum};
}

Tensors backward(const Parts& parts, const Tensors& in, Scalars scalars) {
  Tensors sums;
  for (const AttentionInput which : {kQuery, kKey, kValue})
    sums.push_back(at::zeros(in[which].sizes(), in[which].options().dtype(wide(in[which]))));
  const Steering into_scratch;
  for (const Part& part : parts) {
    const Tensors terms = part.run(in, scalars);
    for (size_t index = 0; index < sums.size(); ++index)
      within(sums[index], has_keys(index) ? part.keys : part.queries).add_(terms[index]);
  }
  return sums;
}

}  // namespace

bool has_some_positions(const KernelSpec& spec) {
  return ops::Attention{{spec.op}}.causal() &&
         spec.input_shape(kQuery)[kPositions] < spec.input(kQuery).type.shape[kPositions];
}

Kernel attention_by_position(const KernelSpec& spec, const MakeKernel& make) {
  const auto parts = std::make_shared<Parts>();
  const int64_t keys = spec.input_shape(kKey)[kPositions];
  const Region piece = spec.input(kQuery).piece(spec.seat);
  Run queries;
  for (const Run& run : piece[kPositions]) {
    queries = {queries.end(), run.length};
    if (run.start > 0) parts->emplace_back(spec, make, queries, Run{0, std::min(run.start, keys)}, false);
    if (run.start < keys)
      parts->emplace_back(spec, make, queries, Run{run.start, std::min(run.end(), keys) - run.start}, true);
  }
  return [parts, pass = ops::Attention{{spec.op}}.is_backward() ? backward : forward](Tensors& in, Scalars scalars) {
    return pass(*parts, in, scalars);
  };
}

}  // namespace meshwright
