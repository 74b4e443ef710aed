#include "ops/layouts.h"

#include <algorithm>
#include <numeric>

#include "ir/strides.h"
#include "ops/decomposer.h"
#include "ops/formula_args.h"
#include "ops/registry.h"

namespace meshwright::ops {
namespace {

// Deals out the dimensions of one side of a reshape, factor by factor.
struct Side {
  const Shape& shape;
  OperandFactors& dims;
  int dim = -1;
  int64_t left = 1;  // Of the current dimension.
  int64_t done = 1;  // The product of all factors so far.

  bool advance() {
    while (left == 1 && dim + 1 < std::ssize(shape)) left = shape[++dim];
    return left > 1;
  }
  void take(int factor, int64_t extent) {
    dims[dim].push_back(factor);
    left /= extent;
    done *= extent;
  }
};

void reshape_rule(B& b) {
  Side from{b.input(0), b.rule().inputs[0]};
  Side to{b.output(), b.rule().outputs[0]};
  while (from.advance() && to.advance()) {
    const int64_t common = std::gcd(from.left, to.left);
    if (from.done == to.done && common > 1) {
      const int factor = b.add_factor(common);
      from.take(factor, common);
      to.take(factor, common);
      continue;
    }
    // The sides disagree, as 2x3 and 3x2 do. What lies before their next common boundary stays whole.
    Side& behind = from.done < to.done ? from : to;
    const int64_t wanted = std::lcm(from.done, to.done) / behind.done;
    const int64_t extent = std::gcd(wanted, behind.left) > 1 ? std::gcd(wanted, behind.left) : behind.left;
    behind.take(b.add_factor(extent, false), extent);
  }
  for (Side* side : {&from, &to}) {
    while (side->advance()) side->take(b.add_factor(side->left, false), side->left);
  }
  b.view();
}

void permute_rule(B& b) {
  const Ints& order = b.op().arg<Ints>(1);
  for (size_t dim = 0; dim < order.size(); ++dim) {
    b.rule().inputs[0][order[dim]] = b.rule().outputs[0][dim] = {b.add_factor(b.output()[dim])};
  }
  b.view();
}

void cat_rule(B& b) {
  const int64_t dim = b.dims_arg(1).at(0);
  std::vector<int> parts(b.op().inputs.size());
  std::iota(parts.begin(), parts.end(), 0);
  b.except({dim}).linear({parts});

  // Parts that are all multiples of one block can each be split within that block, as Q, K and V are by heads.
  int64_t block = 0;
  for (const int part : parts) block = std::gcd(block, b.input(part)[dim]);
  if (block == 1) return;
  const int shared = b.add_factor(block);
  auto in_blocks = [&](const Shape& shape) { return DimFactors{b.add_factor(shape[dim] / block, false), shared}; };
  for (const int part : parts) b.rule().inputs[part][dim] = in_blocks(b.input(part));
  b.rule().outputs[0][dim] = in_blocks(b.output());
}

void roll(B& b) {
  const Ints dims = b.dims_arg(2);  // Without any, it rolls the flattened tensor.
  if (!dims.empty()) b.except(dims);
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

std::optional<Ints> reshape_strides(const Op&, const ViewEnds& ends) {
  if (ends.source.strides.empty()) return Ints();
  return product(ends.from) == product(ends.to) ? reshaped_strides(ends.from, ends.strides, ends.to) : std::nullopt;
}

std::optional<Ints> permute_strides(const Op& op, const ViewEnds& ends) {
  Ints strides;
  for (const int64_t dim : dims_of(Permute{{op}}.order(), ends.from.size())) strides.push_back(ends.strides[dim]);
  return strides;
}

std::optional<Ints> slice_strides(const Op& op, const ViewEnds& ends) {
  Ints strides = ends.strides;
  strides[dims_of(Slice{{op}}.dim(), strides.size())[0]] *= Slice{{op}}.step();
  return strides;
}

std::optional<Ints> expand_strides(const Op&, const ViewEnds& ends) {
  Ints strides = ends.strides;
  const Shape& whole = ends.source.type.shape;
  for (size_t dim = 0; dim < whole.size(); ++dim) strides[dim] *= whole[dim] == 1 ? 0 : 1;
  strides.insert(strides.begin(), ends.to.size() - whole.size(), 0);
  return strides;
}

void like_its_input(const Op& op, ResultOrder& order) { order.follow(op.inputs, op.outputs); }

void like_its_images(const Op& op, ResultOrder& order) {
  if (std::ranges::all_of(op.inputs, [&](BufferId id) { return order.has_channels_innermost(id); }))
    order.put_channels_last(op.outputs);
}

// A cache of keys and values begins as an empty tensor of one dimension, which has no factors to share.
Replacement without_empty_parts(Decomposer& d, const Op& op) {
  const TensorType type = d.type(op.outputs[0]);
  std::vector<ValueId> parts = op.inputs;
  const bool has_empty = std::erase_if(parts, [&](ValueId part) { return d.type(part).elements() == 0; }) > 0;
  if (parts.empty() || (parts.size() > 1 && !has_empty)) return std::nullopt;
  for (ValueId& part : parts) part = d.cast(part, type.dtype);
  if (parts.size() == 1) return parts;
  return {{d.emit(op.name, {TensorListArg{static_cast<int>(parts.size())}, op.args.at(1)}, parts, type)}};
}

}  // namespace

void define_layouts(Registry& op) {
  op(Reshape::kName).rule(reshape_rule).view(reshape_strides).traits({kPassesTerms, kSpelledBySizes, kNoScratch});
  op(Permute::kName).rule(permute_rule).view(permute_strides).traits({kPassesTerms, kSpelledBySizes});
  op(Expand::kName).rule([](B& b) { b.pointwise().view(); }).view(expand_strides).traits({kSpelledBySizes});
  op(Slice::kName)
      .rule([](B& b) { b.except(b.dims_arg(1)).view(); })
      .view(slice_strides)
      .traits({kPassesTerms, kSpelledBySizes});
  op(SliceScatter::kName)
      .rule(except(2, {{0, 1}}))
      .results(like_its_input)
      .traits({kPassesTerms, kSpelledBySizes, kOverwritesInput, kAnyStrides});
  op(Append::kName).traits({kAnyStrides});
  op(Strided::kName).rule(strided).traits({kSpelledBySizes});
  op(StridedScatter::kName).rule(strided_scatter).traits({kOverwritesInput});
  op(Bitcast::kName).rule(bitcast);
  op(Cast::kName).rule(einsum("*->*", {{0}})).formula(1, [](S& s) { return s[0]; }).traits({kNoScratch});
  op(Copy::kName).traits({kNoScratch});
  op(Pin::kName).rule([](B& b) { b.pointwise().view(); });
  op(Port::kName).rule(port);

  op(Cat::kName)
      .rule(cat_rule)
      .decomposition(without_empty_parts)
      .results(like_its_images)
      .traits({kPassesTerms, kAnyStrides});
  op("unfold_backward").rule(unfold_backward);
  op("flip").rule(except(1, {{0}}));
  op("roll").rule(roll);
  op("tril triu").rule(einsum("*__->*__", {{0}}));
  op("channel_shuffle").rule([](B& b) { b.except({1}); });
}

}  // namespace meshwright::ops
