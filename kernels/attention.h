#pragma once

#include "kernels/kernel.h"

// What the kernels for attention share.
namespace meshwright {

// Positions among the inputs and the arguments, which ir/ops.h lists.
enum AttentionInput : uint8_t { kQuery, kKey, kValue, kMask, kOutput, kLogSumExp, kGradient };
enum AttentionArg : uint8_t { kCausalArg = 4, kScaleArg, kDropoutArg, kKeyArg };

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
