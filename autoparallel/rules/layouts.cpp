// Ops that rearrange elements, or hand them on.
#include <algorithm>
#include <numeric>

#include "autoparallel/rules/registry.h"
#include "autoparallel/shape_rules.h"
#include "ir/ops.h"

namespace meshwright::rules {
namespace {

void roll(B& b) {
  const Ints dims = b.dims_arg(2);  // Without any, it rolls the flattened tensor.
  if (!dims.empty()) b.except(dims);
}

void leave_turn(B& b) {
  b.pointwise();
  if (b.op().arg<bool>(1)) b.linear({{0}});
}

void port(B& b) {
  if (!b.op().inputs.empty()) b.pointwise().view();
}

// A dimension of the view can be split if the storage has it too, which is when every other either steps over it whole
// or stays within one of its steps. The steps over it then shrink with it. The strides are argument `arg`.
void share_with_storage(B& b, const Shape& view, OperandFactors& view_dims, int arg) {
  const Ints& strides = b.op().arg<Ints>(arg);
  const int64_t offset = b.op().arg<int64_t>(arg + 1);
  std::vector<int> moving(view.size());
  std::iota(moving.begin(), moving.end(), 0);
  std::erase_if(moving, [&](int dim) { return view[dim] == 1 || strides[dim] == 0; });
  std::ranges::stable_sort(moving, std::greater(), [&](int dim) { return strides[dim]; });

  DimFactors& storage = b.rule().inputs[0][0];
  int64_t left = b.input(0)[0];
  for (const int dim : moving) {
    const int64_t span = view[dim] * strides[dim];
    int64_t reach = offset % span == 0 ? 0 : offset;
    for (const int other : moving) {
      if (other != dim && strides[other] % span != 0) reach += (view[other] - 1) * strides[other];
    }
    if (left % span != 0 || reach >= strides[dim]) continue;
    storage.push_back(b.add_factor(left / span, false));
    const int factor = storage.emplace_back(b.add_factor(view[dim]));
    view_dims[dim] = {factor};
    left = strides[dim];
    for (const int other : moving) {
      if (strides[other] % span == 0) b.rule().size_args.push_back({factor, arg, other});
    }
    if (offset % span == 0) b.rule().size_args.push_back({factor, arg + 1});
  }
  if (storage.empty()) return b.decline();
  storage.push_back(b.add_factor(left, false));
}

void strided(B& b) { share_with_storage(b, b.output(), b.rule().outputs[0], 1); }

void strided_scatter(B& b) {
  share_with_storage(b, b.input(1), b.rule().inputs[1], 2);
  b.rule().outputs[0] = b.rule().inputs[0];
}

void bitcast(B& b) {
  const int64_t wide_elements = std::min(b.input(0)[0], b.output()[0]);
  if (b.input(0)[0] * item_size(b.input_dtype(0)) != b.output()[0] * item_size(b.output_dtype())) return b.decline();
  b.einsum("(eP)->(eP)", {{'e', wide_elements}});
}

// The gradient has one more dimension than the result, at the end.
void unfold_backward(B& b) {
  const int64_t unfolded = dims_of(b.op().args[2], b.output().size()).at(0);
  for (int dim = 0; dim < std::ssize(b.output()); ++dim) {
    if (dim == unfolded) continue;
    const int factor = b.add_factor(b.output()[dim]);
    b.rule().inputs[0][dim] = b.rule().outputs[0][dim] = {factor};
    b.rule().size_args.push_back({factor, 1, dim});
  }
  b.linear({{0}});
}

}  // namespace

void add_layouts(Registry& rules) {
  rules.insert({
      {ops::kReshape, reshape_rule},
      {ops::kPermute, permute_rule},
      {ops::kExpand, [](B& b) { b.pointwise().view(); }},
      {ops::kSlice, [](B& b) { b.except(b.dims_arg(1)).view(); }},
      {ops::kSliceScatter, except(2, {{0, 1}})},
      {ops::kPin, [](B& b) { b.pointwise().view(); }},
      {ops::kEnterTurn, einsum("*->*", {{0}})},
      {ops::kLeaveTurn, leave_turn},
      {ops::kPort, port},
      {ops::kStrided, strided},
      {ops::kStridedScatter, strided_scatter},
      {ops::kBitcast, bitcast},
      {"aten::unfold_backward", unfold_backward},
      {"aten::cat", cat_rule},
      {"aten::flip", except(1, {{0}})},
      {"aten::roll", roll},
      {"aten::tril", einsum("*__->*__", {{0}})},
      {"aten::triu", einsum("*__->*__", {{0}})},
      {"aten::channel_shuffle", [](B& b) { b.except({1}); }},
  });
}

}  // namespace meshwright::rules
