// Ops that read or write where indices say, and ops that search.
#include "autoparallel/rules/registry.h"
#include "autoparallel/shape_rules.h"

namespace meshwright::rules {
namespace {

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

}  // namespace

void add_indexing(Registry& rules) {
  rules.insert({
      {"aten::gather", gather},
      {"aten::scatter.*", except(1)},
      {"aten::scatter_add", scatter_add},
      {"aten::scatter_reduce.two", except(1)},
      {"aten::index.Tensor", index_rule},
      {"aten::index_put", index_put_rule},
      {"aten::index_select", index_select_rule},
      {"aten::index_add", index_add_rule},
      {"aten::embedding", einsum("ve,*->*e", {{0}})},
      {"aten::embedding_dense_backward", embedding_backward},
      {"aten::index_copy", except(1)},
      {"aten::index_fill.*", except(1)},
      {"aten::index_reduce", except(1)},
      {"aten::take", einsum("~,*->*", {{0}})},
      {"aten::searchsorted.Tensor", einsum("*_,*v,*_->*v")},
      {"aten::bucketize.Tensor", einsum("*,_->*")},
      {"aten::isin.Tensor_Tensor", einsum("*,~->*")},
      {"aten::isin.Tensor_Scalar", einsum("*->*")},
  });
}

}  // namespace meshwright::rules
