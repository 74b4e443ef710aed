#include "ops/attention.h"

#include "ops/registry.h"

namespace meshwright::ops {
namespace {

// `spec` is written with q, k and l for operands shaped like the query, the key and the logsumexp.
ShardingRule attention(const char* spec, int64_t matmuls) {
  return [=](B& b) {
    b.einsum(spell(spec, {{'q', "b(hr)t_"}, {'k', "bh__"}, {'l', "b(hr)t"}}), {{'h', b.input(1)[1]}});
    Factor& queries = b.rule().factors[b.rule().inputs[Attention::kQuery][Attention::kPositions].at(0)];
    queries.positions = true;
    queries.triangular = Attention{{b.op()}}.causal();
    // Parts of the keys are merged by their log-sum-exp, which does not tell that a mask has hidden a whole part.
    queries.splittable = !queries.triangular || b.op().inputs[Attention::kMask] == kNoValue;
    b.flops(2 * matmuls * product(b.input(0)) * b.input(1)[2]);
  };
}

int64_t attention_scratch(const Plan& plan, const Op& op) {
  const Attention view{{op}};
  const Shape query = plan.buffers[op.inputs[Attention::kQuery]].largest_shape(plan.micro_batches);
  const Shape key = plan.buffers[op.inputs[Attention::kKey]].largest_shape(plan.micro_batches);
  // With dropout the probabilities are written out.
  const int64_t scores = view.dropout() > 0 ? int64_t{4} * query[0] * query[1] * query[2] * key[2] : 0;
  // A piece of the positions is computed in parts, each with results of its own.
  const bool in_parts = view.causal() && query[2] < plan.buffers[op.inputs[Attention::kQuery]].type.shape[2];
  const int64_t parts = in_parts && view.is_backward() ? int64_t{4} * 4 * product(key) : 0;
  return (view.is_backward() ? 3 : 2) * scores + parts +
         (view.is_backward() ? 4 : 1) * largest_bytes(plan, op.inputs[Attention::kQuery]) / (scores > 0 ? 1 : 4);
}

// The rows of all sequences lie one after another, and each query has its own range of keys. So any rows can be
// computed apart. The arguments are listed in kernels/common/packed_attention.cpp.
ShardingRule packed_attention(const char* spec, int64_t matmuls) {
  return [=](B& b) {
    b.einsum(spell(spec, {{'q', "t(hr)_"}, {'k', "_h_"}, {'l', "t(hr)"}}), {{'h', b.input(1)[1]}});
    b.flops(2 * matmuls * product(b.input(0)) * b.op().arg<int64_t>(6));
  };
}

// As the flash kernels leave theirs.
void attention_results(const Op& op, ResultOrder& order) {
  if (Attention{{op}}.is_backward()) {
    for (const BufferId id : op.outputs) order.nest(id, {4, 2, 3, 1});
    return;
  }
  order.follow(std::span(op.inputs).first(1), std::span(op.outputs).first(1));
  order.nest(op.outputs[1], {3, 1, 2});
}

}  // namespace

void define_attention(Registry& op) {
  op(Attention::kForward).rule(attention("q,k,k,q->q,l", 2));
  op(Attention::kBackward).rule(attention("q,k,k,q,q,l,q->q,k,k", 5));
  for (const char* name : {Attention::kForward, Attention::kBackward})
    op(name).work(Work::kAttention).scratch(attention_scratch).results(attention_results).traits({kPositional});
  op("meshwright::packed_attention").rule(packed_attention("q,k,k,t,t,l->q,l", 2)).work(Work::kAttention);
  op("meshwright::packed_attention_backward")
      .rule(packed_attention("q,k,k,t,t,l,l,l,q->q,k,k", 5))
      .work(Work::kAttention);
}

}  // namespace meshwright::ops
