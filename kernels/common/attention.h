#pragma once

#include "kernels/common/random.h"
#include "ops/attention.h"

// What the kernels for attention share.
namespace meshwright {

using AttentionInput = ops::Attention::Input;
using enum ops::Attention::Input;

// The probabilities are written out, and made again for the backward pass.
Kernel written_out_attention(const KernelSpec& spec);

// Whether the op is causal, and the rank has only some of its queries.
bool has_some_positions(const KernelSpec& spec);
// For such an op without dropout. `make` gives the kernels for its parts, in each of which it has all queries.
using MakeKernel = std::function<Kernel(const KernelSpec&)>;
Kernel attention_by_position(const KernelSpec& spec, const MakeKernel& make);

// The draws that decide what is dropped.
RandomPiece dropout_noise(const KernelSpec& spec);

// A key or value with one head for each of the query's.
inline at::Tensor for_each_head(const at::Tensor& grouped, int64_t heads) {
  return grouped.size(1) == heads
             ? grouped
             : grouped.unsqueeze(2).expand({-1, -1, heads / grouped.size(1), -1, -1}).flatten(1, 2);
}

// The gradient of that.
inline at::Tensor for_each_group(const at::Tensor& heads, int64_t groups) {
  return heads.size(1) == groups ? heads : heads.unflatten(1, {groups, -1}).sum(2);
}

}  // namespace meshwright
