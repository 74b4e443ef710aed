#pragma once

#include <array>
#include <cstdint>

namespace meshwright {

// The values of a loss's `reduction` argument.
constexpr int64_t kReduceNone = 0;
constexpr int64_t kReduceMean = 1;
constexpr int64_t kReduceSum = 2;

// A loss, or its gradient, that is pointwise but for that argument.
struct PointwiseLoss {
  const char* name;
  int reduction_arg;
};

constexpr std::array<PointwiseLoss, 11> kPointwiseLosses = {{
    {"aten::mse_loss", 2},
    {"aten::mse_loss_backward", 3},
    {"aten::smooth_l1_loss", 2},
    {"aten::smooth_l1_loss_backward", 3},
    {"aten::huber_loss", 2},
    {"aten::huber_loss_backward", 3},
    {"aten::soft_margin_loss", 2},
    {"aten::soft_margin_loss_backward", 3},
    {"aten::binary_cross_entropy", 3},
    {"aten::binary_cross_entropy_backward", 4},
    {"aten::binary_cross_entropy_with_logits", 4},
}};

}  // namespace meshwright
