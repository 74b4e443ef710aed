// Normalisations and gates.

#include "ops/registry.h"

namespace meshwright::ops {
namespace {

// `spec` is written with x for operands that have the leading dimensions, and w for those that lack them.
ShardingRule layer_norm(const char* spec, int shape_arg) {
  return [=](B& b) {
    const std::string whole(b.op().arg<Ints>(shape_arg).size(), '_');
    b.einsum(spell(spec, {{'x', "*" + whole}, {'w', whole}}));
  };
}

// `sizes` is the position of the arguments N, C, HxW and groups.
ShardingRule group_norm(const char* spec, int sizes) {
  return [=](B& b) {
    b.einsum(spec, {{'g', b.op().arg<int64_t>(sizes + 3)}});
    b.size_arg('n', sizes).size_arg('g', sizes + 1).size_arg('g', sizes + 3);
  };
}

// Its last argument is the dimension along which each slice has a norm of its own.
void weight_norm(B& b) { b.only(b.dims_arg(b.op().args.size() - 1).at(0)); }

}  // namespace

void define_norms(Registry& op) {
  op("native_layer_norm").rule(layer_norm("x,w,w->x,x,x", 1)).cost(0.25);
  op("native_layer_norm_backward").rule(layer_norm("x,x,x,x,w,w->x,w,w", 2)).cost(0.5);
  op("native_group_norm").rule(group_norm("n(gC)~,(gC),(gC)->n(gC)~,ng,ng", 3)).cost(0.25);
  op("native_group_norm_backward").rule(group_norm("n(gC)~,n(gC)~,ng,ng,(gC)->n(gC)~,(gC),(gC)", 5)).cost(0.5);
  op.containing("batch_norm").traits({kMetaKernelIsCudas});
  op("_weight_norm_interface _weight_norm_interface_backward").rule(weight_norm);
  op("glu").rule(except(1));
  op("glu_backward").rule(except(2));
}

}  // namespace meshwright::ops
