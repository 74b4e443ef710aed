#include "autoparallel/shape_rules.h"

#include <algorithm>
#include <numeric>

namespace meshwright {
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

// The factors of `self[indices]`, for an op whose inputs start with self and the indices.
struct Indexing {
  std::vector<int> result;  // A factor for each dimension.
  std::vector<int> picked;  // Those that run along the index tensors.
};

void align_right(const std::vector<int>& factors, const Shape& shape, const Rule& rule, OperandFactors& dims) {
  for (size_t back = 1; back <= std::min(shape.size(), factors.size()); ++back) {
    const int factor = factors[factors.size() - back];
    if (rule.factors[factor].extent == shape[shape.size() - back]) dims[shape.size() - back] = {factor};
  }
}

std::optional<Indexing> describe_indexing(RuleBuilder& builder) {
  const int count = builder.op().arg<TensorListArg>(1).count;
  std::vector<int> indexed;
  Shape common;
  for (int dim = 0; dim < count; ++dim) {
    if (builder.op().inputs[1 + dim] == kNoValue) continue;
    // A mask picks a number of elements that only the data decides.
    if (item_size(builder.input_dtype(1 + dim)) == 1) return std::nullopt;
    indexed.push_back(dim);
    const Shape& shape = builder.input(1 + dim);
    if (shape.size() > common.size()) common.insert(common.begin(), shape.size() - common.size(), 1);
    std::transform(shape.rbegin(), shape.rend(), common.rbegin(), common.rbegin(),
                   [](int64_t a, int64_t b) { return std::max(a, b); });
  }
  if (indexed.empty()) return std::nullopt;

  Indexing indexing;
  Rule& rule = builder.rule();
  for (const int64_t size : common) indexing.picked.push_back(builder.add_factor(size));
  for (const int dim : indexed) align_right(indexing.picked, builder.input(1 + dim), rule, rule.inputs[1 + dim]);
  for (int dim = 0; dim < std::ssize(builder.input(0)); ++dim) {
    if (std::ranges::count(indexed, dim) > 0) continue;
    indexing.result.push_back(builder.add_factor(builder.input(0)[dim]));
    rule.inputs[0][dim] = {indexing.result.back()};
  }
  // As in NumPy, the picked dimensions replace the indexed ones if those are adjacent, and otherwise come first.
  const bool adjacent = indexed.back() - indexed.front() + 1 == std::ssize(indexed);
  indexing.result.insert(indexing.result.begin() + (adjacent ? indexed.front() : 0), indexing.picked.begin(),
                         indexing.picked.end());
  return indexing;
}

// For (self, dim, index): shares the other dimensions between self and `other`, whose `dim` runs along the index.
void along_index(RuleBuilder& builder, const Shape& other, OperandFactors& other_dims) {
  const int64_t indexed = builder.dims_arg(1).at(0);
  for (int dim = 0; dim < std::ssize(other); ++dim) {
    if (dim == indexed && builder.input(1).empty()) continue;
    other_dims[dim] = {builder.add_factor(other[dim])};
    (dim == indexed ? builder.rule().inputs[1][0] : builder.rule().inputs[0][dim]) = other_dims[dim];
  }
}

}  // namespace

void reshape_rule(RuleBuilder& builder) {
  Side from{builder.input(0), builder.rule().inputs[0]};
  Side to{builder.output(), builder.rule().outputs[0]};
  while (from.advance() && to.advance()) {
    const int64_t common = std::gcd(from.left, to.left);
    if (from.done == to.done && common > 1) {
      const int factor = builder.add_factor(common);
      from.take(factor, common);
      to.take(factor, common);
      continue;
    }
    // The sides disagree, as 2x3 and 3x2 do. What lies before their next common boundary stays whole.
    Side& behind = from.done < to.done ? from : to;
    const int64_t wanted = std::lcm(from.done, to.done) / behind.done;
    const int64_t extent = std::gcd(wanted, behind.left) > 1 ? std::gcd(wanted, behind.left) : behind.left;
    behind.take(builder.add_factor(extent, false), extent);
  }
  for (Side* side : {&from, &to}) {
    while (side->advance()) side->take(builder.add_factor(side->left, false), side->left);
  }
  builder.view();
}

void permute_rule(RuleBuilder& builder) {
  const Ints& order = builder.op().arg<Ints>(1);
  for (size_t dim = 0; dim < order.size(); ++dim) {
    builder.rule().inputs[0][order[dim]] = builder.rule().outputs[0][dim] = {builder.add_factor(builder.output()[dim])};
  }
  builder.view();
}

void cat_rule(RuleBuilder& builder) {
  const int64_t dim = builder.dims_arg(1).at(0);
  std::vector<int> parts(builder.op().inputs.size());
  std::iota(parts.begin(), parts.end(), 0);
  builder.except({dim}).linear({parts});

  // Parts that are all multiples of one block can each be split within that block, as Q, K and V are by heads.
  int64_t block = 0;
  for (const int part : parts) block = std::gcd(block, builder.input(part)[dim]);
  if (block == 1) return;
  const int shared = builder.add_factor(block);
  auto in_blocks = [&](const Shape& shape) {
    return DimFactors{builder.add_factor(shape[dim] / block, false), shared};
  };
  for (const int part : parts) builder.rule().inputs[part][dim] = in_blocks(builder.input(part));
  builder.rule().outputs[0][dim] = in_blocks(builder.output());
}

void index_rule(RuleBuilder& builder) {
  const std::optional<Indexing> indexing = describe_indexing(builder);
  if (!indexing) return;
  align_right(indexing->result, builder.output(), builder.rule(), builder.rule().outputs[0]);
  builder.linear({{0}});
}

void index_put_rule(RuleBuilder& builder) {
  const std::optional<Indexing> indexing = describe_indexing(builder);
  if (!indexing) return;
  Rule& rule = builder.rule();
  align_right(indexing->result, builder.input(rule.inputs.size() - 1), rule, rule.inputs.back());
  rule.outputs[0] = rule.inputs[0];
  const bool accumulates = builder.op().arg<bool>(3) && builder.input_dtype(0) != DType::kBool;
  for (const int factor : indexing->picked) rule.factors[factor].splittable = accumulates;
  if (accumulates) builder.addend(0);
}

void index_select_rule(RuleBuilder& builder) {
  along_index(builder, builder.output(), builder.rule().outputs[0]);
  builder.linear({{0}});
}

void index_add_rule(RuleBuilder& builder) {
  if (builder.input(2).size() != builder.input(0).size() || builder.input_dtype(0) == DType::kBool) return;
  along_index(builder, builder.input(2), builder.rule().inputs[2]);
  builder.rule().outputs[0] = builder.rule().inputs[0];
  builder.addend(0).linear({{0, 2}});
}

}  // namespace meshwright
