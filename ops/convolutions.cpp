#include "ops/convolutions.h"

#include <numeric>

#include "ops/decomposer.h"
#include "ops/registry.h"

namespace meshwright::ops {
namespace {

// `spec` is written with x, w and y for the input, weight and output.
ShardingRule convolution(const char* spec) {
  return [=](B& b) {
    const Convolution view{{b.op()}};
    const bool transposed = view.transposed();
    const std::string spelled =
        spell(spec, {{'x', "n(gc)~"}, {'y', "n(go)~"}, {'b', "(go)"}, {'w', transposed ? "(gc)o~" : "(go)c~"}});
    b.einsum(spelled, {{'g', view.groups()}}).size_arg('g', view.first_setting() + 5);

    const bool forward = view.is_forward();
    const Shape& x = b.input(forward ? 0 : 1);
    const Shape& y = forward ? b.output() : b.input(0);
    const Shape& dense = transposed ? x : y;  // The side that has one window for each element.
    b.flops(2 * product(dense) / dense[1] * product(b.input(forward ? 1 : 2)));
    if (forward) b.addend(2);
  };
}

// The three gradients sum over different factors, so each is its own op.
Replacement three_gradients(Decomposer& d, const Op& op) {
  std::vector<ValueId> results = op.outputs;
  for (const int which : {0, 1}) {
    if (results[which] == kNoValue) continue;
    const char* name = which == 0 ? Convolution::kInputGrad : Convolution::kWeightGrad;
    results[which] = d.emit(name, op.args, op.inputs, d.type(results[which]));
  }
  if (results[2] != kNoValue) {
    Ints over(d.type(op.inputs[0]).shape.size());
    std::iota(over.begin(), over.end(), 0);
    over.erase(over.begin() + 1);
    results[2] = d.shaped_as(d.sum(op.inputs[0], over), results[2]);
  }
  return results;
}

// A kernel may put every operand into an order of its own.
int64_t reordered_operands(const Plan& plan, const Op& op) {
  int64_t bytes = largest_bytes(plan, op.outputs[0]);
  for (const BufferId id : op.inputs) bytes += largest_bytes(plan, id);
  return bytes;
}

// cuDNN has no such kernels in double precision.
void images_channels_last(const Op& op, ResultOrder& order) {
  const DType dtype = order.buffer_of(op.outputs[0]).type.dtype;
  if (is_floating(dtype) && dtype != DType::kFloat64) order.put_channels_last(op.outputs);
}

}  // namespace

Op Convolution::in_aten() const {
  Op whole = op;
  whole.name = "aten::convolution_backward";
  whole.args.at(3) = {};
  whole.args.at(10) = is_weight_grad() ? Ints{0, 1, 0} : Ints{1, 0, 0};
  return whole;
}

void define_convolutions(Registry& op) {
  op(Convolution::kForward).rule(convolution("x,w,b->y")).results(images_channels_last).traits({kWorthMerging});
  op(Convolution::kInputGrad).rule(convolution("y,x,w->x")).results(images_channels_last);
  // A weight is row-major, and its update is fastest if its gradient is too.
  op(Convolution::kWeightGrad).rule(convolution("y,x,w->w"));
  for (const char* name : {Convolution::kForward, Convolution::kInputGrad, Convolution::kWeightGrad})
    op(name).work(Work::kConvolution).scratch(reordered_operands);
  op("convolution_backward").decomposition(three_gradients);
}

}  // namespace meshwright::ops
