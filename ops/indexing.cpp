// Ops that read or write where indices say, and ops that search.
#include "ops/indexing.h"

#include <algorithm>

#include "ops/decomposer.h"
#include "ops/registry.h"

namespace meshwright::ops {
namespace {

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

std::optional<Indexing> describe_indexing(B& b) {
  const int count = b.op().arg<TensorListArg>(1).count;
  std::vector<int> indexed;
  Shape common;
  for (int dim = 0; dim < count; ++dim) {
    if (b.op().inputs[1 + dim] == kNoValue) continue;
    // A mask picks a number of elements that only the data decides.
    if (item_size(b.input_dtype(1 + dim)) == 1) return std::nullopt;
    indexed.push_back(dim);
    const Shape& shape = b.input(1 + dim);
    if (shape.size() > common.size()) common.insert(common.begin(), shape.size() - common.size(), 1);
    std::transform(shape.rbegin(), shape.rend(), common.rbegin(), common.rbegin(),
                   [](int64_t a, int64_t b) { return std::max(a, b); });
  }
  if (indexed.empty()) return std::nullopt;

  Indexing indexing;
  Rule& rule = b.rule();
  for (const int64_t size : common) indexing.picked.push_back(b.add_factor(size));
  for (const int dim : indexed) align_right(indexing.picked, b.input(1 + dim), rule, rule.inputs[1 + dim]);
  for (int dim = 0; dim < std::ssize(b.input(0)); ++dim) {
    if (std::ranges::count(indexed, dim) > 0) continue;
    indexing.result.push_back(b.add_factor(b.input(0)[dim]));
    rule.inputs[0][dim] = {indexing.result.back()};
  }
  // As in NumPy, the picked dimensions replace the indexed ones if those are adjacent, and otherwise come first.
  const bool adjacent = indexed.back() - indexed.front() + 1 == std::ssize(indexed);
  indexing.result.insert(indexing.result.begin() + (adjacent ? indexed.front() : 0), indexing.picked.begin(),
                         indexing.picked.end());
  return indexing;
}

// For (self, dim, index): shares the other dimensions between self and `other`, whose `dim` runs along the index.
void along_index(B& b, const Shape& other, OperandFactors& other_dims) {
  const int64_t indexed = b.dims_arg(1).at(0);
  for (int dim = 0; dim < std::ssize(other); ++dim) {
    if (dim == indexed && b.input(1).empty()) continue;
    other_dims[dim] = {b.add_factor(other[dim])};
    (dim == indexed ? b.rule().inputs[1][0] : b.rule().inputs[0][dim]) = other_dims[dim];
  }
}

void index_rule(B& b) {
  const std::optional<Indexing> indexing = describe_indexing(b);
  if (!indexing) return;
  align_right(indexing->result, b.output(), b.rule(), b.rule().outputs[0]);
  b.linear({{0}});
}

void index_put_rule(B& b) {
  const std::optional<Indexing> indexing = describe_indexing(b);
  if (!indexing) return;
  Rule& rule = b.rule();
  align_right(indexing->result, b.input(rule.inputs.size() - 1), rule, rule.inputs.back());
  rule.outputs[0] = rule.inputs[0];
  const bool accumulates = b.op().arg<bool>(3) && b.input_dtype(0) != DType::kBool;
  for (const int factor : indexing->picked) rule.factors[factor].splittable = accumulates;
  if (accumulates) b.addend(0);
}

void index_select_rule(B& b) {
  along_index(b, b.output(), b.rule().outputs[0]);
  b.linear({{0}});
}

void index_add_rule(B& b) {
  if (b.input(2).size() != b.input(0).size() || b.input_dtype(0) == DType::kBool) return;
  along_index(b, b.input(2), b.rule().inputs[2]);
  b.rule().outputs[0] = b.rule().inputs[0];
  b.addend(0).linear({{0, 2}});
}

void embedding_backward(B& b) {
  const bool counts_repeats = b.op().arg<bool>(4);  // For which it needs every index, and a row for each.
  b.einsum(counts_repeats ? "e,~->_e" : "*e,*->ve").linear({{0}});
  if (!counts_repeats) b.size_arg('v', 2);
}

// For (self, dim, index): the index and `other` may also be split along `dim`, for which self stays whole.
bool share_along_index(B& b, const Shape& other, OperandFactors& other_dims) {
  const int64_t dim = b.dims_arg(1).at(0);
  b.except({dim});
  if (other.empty() || other != b.input(1)) return false;
  other_dims[dim] = b.rule().inputs[1][dim] = {b.add_factor(other[dim])};
  return true;
}

void gather(B& b) {
  share_along_index(b, b.output(), b.rule().outputs[0]);
  b.linear({{0}});
}

void scatter_add(B& b) {
  if (b.input_dtype(0) == DType::kBool) {
    b.except(b.dims_arg(1));
  } else if (share_along_index(b, b.input(2), b.rule().inputs[2])) {
    b.addend(0);
  }
}

// The size of the result is known by now, so each piece of the indices can count into all of it.
Replacement bincount(Decomposer& d, const Op& op) {
  const TensorType type = d.type(op.outputs[0]);
  const ValueId bins = d.cast(op.inputs[0], DType::kInt64);
  const ValueId weights =
      op.inputs[1] == kNoValue ? d.full(1, {type.dtype, d.type(bins).shape}) : d.cast(op.inputs[1], type.dtype);
  return {{d.emit("aten::index_add", {TensorArg{}, int64_t{0}, TensorArg{}, TensorArg{}, int64_t{1}},
                  {d.full(0, type), bins, weights}, type)}};
}

}  // namespace

bool RowAccess::adds() const { return is<AddListedRows>(op); }

ValueId RowAccess::rows() const { return adds() ? op.inputs.at(AddListedRows::kRows) : op.outputs.at(0); }

void define_indexing(Registry& op) {
  op(Embedding::kName).rule(einsum("ve,*->*e", {{0}})).traits({kLooksUp, kPositional});
  op(EmbeddingBackward::kName).rule(embedding_backward).traits({kPositional});
  op(TakeListedRows::kName).rule(einsum("ve,n->ne", {{0}})).traits({kLooksUp, kPositional});
  // Dividing the ids would make the whole table a sum over ranks.
  op(AddListedRows::kName)
      .rule(einsum("ve,_,_e->ve"))
      .traits({kLooksUp, kOverwritesInput, kPositional})
      .scratch([](const Plan& plan, const Op& add) { return largest_bytes(plan, add.inputs[AddListedRows::kRows]); });
  op(Distinct::kName).rule([](B&) {}).cost(Distinct::kCost);
  op.containing("_embedding_bag").traits({kMetaKernelIsCudas});
  op("gather").rule(gather).traits({kAnyStrides});
  op("index.Tensor").rule(index_rule).traits({kAnyStrides});
  op("index_put").rule(index_put_rule);
  op("index_select").rule(index_select_rule);
  op("index_add").rule(index_add_rule);
  op("scatter_add").rule(scatter_add);
  op("scatter.* scatter_reduce.two index_copy index_fill.*").rule(except(1));
  // The CPU's fails in 16 bits where a slice has one element, as a rank's piece may.
  op("index_reduce").rule(except(1)).traits({kNo16BitsOnCpu});
  op("take").rule(einsum("~,*->*", {{0}}));
  op("bincount").decomposition(bincount);
  op("repeat_interleave segment_reduce _segment_reduce_backward").traits({kFaultsOnZeros});
  op("searchsorted.Tensor").rule(einsum("*_,*v,*_->*v"));
  op("bucketize.Tensor").rule(einsum("*,_->*"));
  op("isin.Tensor_Tensor").rule(einsum("*,~->*"));
  op("isin.Tensor_Scalar").rule(einsum("*->*"));
}

}  // namespace meshwright::ops
