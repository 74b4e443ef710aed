#pragma once

// The ops that Meshwright adds to ATen's. None takes its result's size as an argument: a worker reads that from the
// result's buffer, so that the same op serves for any piece.
namespace meshwright::ops {

// (x)
constexpr const char* kReshape = "meshwright::reshape";
// (x, order)
constexpr const char* kPermute = "meshwright::permute";
// (x): repeats dimensions of size 1.
constexpr const char* kExpand = "meshwright::expand";
// (x, dim, start, step)
constexpr const char* kSlice = "meshwright::slice";
// (x, part, dim, start, step): x with that slice replaced.
constexpr const char* kSliceScatter = "meshwright::slice_scatter";
// (flat, strides, offset): a view that is no combination of the above, such as overlapping windows.
constexpr const char* kStrided = "meshwright::strided";
// (flat, part, strides, offset): flat with that view replaced.
constexpr const char* kStridedScatter = "meshwright::strided_scatter";
// (flat): the same bytes as another type.
constexpr const char* kBitcast = "meshwright::bitcast";
// (x): converts the element type.
constexpr const char* kCast = "meshwright::cast";
// (x): x in memory of its own.
constexpr const char* kCopy = "meshwright::copy";
// A chain of pointwise ops. ir/formula.h has its arguments.
constexpr const char* kFused = "meshwright::fused";
// (the arguments of a fused op of one member, and then a count and dims): so many of its last results are summed over
// those dimensions, and are row-major.
constexpr const char* kFusedSums = "meshwright::fused_sums";
// (x, states): x, which must lie so on each mesh axis: split along that dimension, or for -1 broadcast.
constexpr const char* kPin = "meshwright::pin";
// (x): a micro-batch's slice of x, or as a term of a sum over micro-batches x in the first and zero in the others.
constexpr const char* kEnterTurn = "meshwright::enter_turn";
// (x, linear): joins the micro-batches' slices, or accumulates their terms. Only a maximum or minimum is not linear.
constexpr const char* kLeaveTurn = "meshwright::leave_turn";
// (x?): a value on its way into or out of a segment. Only the planner sees it.
constexpr const char* kPort = "meshwright::port";
// In the next two, x may be narrower than the result.
// (x, peak): the sum of exp(x - peak) along the last dimension, which is kept.
constexpr const char* kSumExp = "meshwright::sum_exp";
// (x, peak, log of the sum): log_softmax along the last dimension.
constexpr const char* kLogSoftmax = "meshwright::log_softmax";
// (gradient, log_softmax, sum of the gradient)
constexpr const char* kLogSoftmaxBackward = "meshwright::log_softmax_backward";
// (the arguments of another op, and then its name): runs that op, and gives the types of its results as ir/probe.h
// says.
constexpr const char* kProbe = "meshwright::probe";
// (number)
constexpr const char* kFull = "meshwright::full";
// (key): draws from [0, 1), or from the standard normal. An element depends only on the key and its global index.
constexpr const char* kUniform = "meshwright::uniform";
constexpr const char* kNormal = "meshwright::normal";
// (query, key, value, mask?, causal, scale, dropout, random key) -> (output, logsumexp)
constexpr const char* kAttention = "meshwright::attention";
// (query, key, value, mask?, causal, scale, dropout, random key, output, logsumexp, output gradient) -> 3 gradients
constexpr const char* kAttentionBackward = "meshwright::attention_backward";
// The arguments of aten::convolution_backward, for one of its gradients.
constexpr const char* kConvolutionInputGrad = "meshwright::convolution_input_grad";
constexpr const char* kConvolutionWeightGrad = "meshwright::convolution_weight_grad";

}  // namespace meshwright::ops
