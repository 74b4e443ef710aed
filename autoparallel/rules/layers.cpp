// Normalisations, gates and losses.
#include "autoparallel/losses.h"
#include "autoparallel/rules/registry.h"
#include "ir/ragged_ops.h"

namespace meshwright::rules {
namespace {

// `spec` is written with x for operands that have the leading dimensions, and w for those that lack them.
Define layer_norm(const char* spec, int shape_arg) {
  return [=](B& b) {
    const std::string whole(b.op().arg<Ints>(shape_arg).size(), '_');
    b.einsum(spell(spec, {{'x', "*" + whole}, {'w', whole}}));
  };
}

// `sizes` is the position of the arguments N, C, HxW and groups.
Define group_norm(const char* spec, int sizes) {
  return [=](B& b) {
    b.einsum(spec, {{'g', b.op().arg<int64_t>(sizes + 3)}});
    b.size_arg('n', sizes).size_arg('g', sizes + 1).size_arg('g', sizes + 3);
  };
}

// A mean that is left after rewriting has no factor to split.
Define nll_loss(const char* unreduced, const char* summed) {
  return [=](B& b) {
    const int64_t reduction = b.op().arg<int64_t>(3);
    if (reduction != kReduceMean) b.einsum(reduction == kReduceNone ? unreduced : summed);
  };
}

Define pointwise_loss(int reduction_arg) {
  return [=](B& b) {
    if (b.op().arg<int64_t>(reduction_arg) != kReduceMean) b.pointwise();
  };
}

// Its last argument is the dimension along which each slice has a norm of its own.
void weight_norm(B& b) { b.only(b.dims_arg(b.op().args.size() - 1).at(0)); }

}  // namespace

void add_layers(Registry& rules) {
  rules.insert({
      {"aten::native_layer_norm", layer_norm("x,w,w->x,x,x", 1)},
      {"aten::native_layer_norm_backward", layer_norm("x,x,x,x,w,w->x,w,w", 2)},
      {"aten::native_group_norm", group_norm("n(gC)~,(gC),(gC)->n(gC)~,ng,ng", 3)},
      {"aten::native_group_norm_backward", group_norm("n(gC)~,n(gC)~,ng,ng,(gC)->n(gC)~,(gC),(gC)", 5)},
      {"aten::_weight_norm_interface", weight_norm},
      {"aten::_weight_norm_interface_backward", weight_norm},
      {"aten::glu", except(1)},
      {"aten::glu_backward", except(2)},
      {"aten::nll_loss_forward", nll_loss("nc,n,c->n,", "nc,n,c->,")},
      {"aten::nll_loss2d_forward", nll_loss("n_hw,nhw,_->nhw,", "n_hw,nhw,_->,")},
      {"aten::nll_loss_backward", einsum("n,nc,n,c,->nc")},
      {"aten::nll_loss2d_backward", einsum("nhw,n_hw,nhw,_,->n_hw")},
      {ops::kCtcLoss, einsum("_n_,n_,n,n->n")},
      {ops::kCtcLossBackward, einsum("_n_,n_,n,n,n->_n_")},
  });
  for (const PointwiseLoss& loss : kPointwiseLosses) rules[loss.name] = pointwise_loss(loss.reduction_arg);
}

}  // namespace meshwright::rules
