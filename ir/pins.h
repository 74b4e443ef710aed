#pragma once

#include <cstdint>
#include <optional>

namespace meshwright {

// The choices that the user has taken from the planner.
struct Pins {
  std::optional<int> data;    // Ranks that divide the batch.
  std::optional<int> tensor;  // Ranks that divide the weights' matmuls.
  std::optional<int64_t> random_plan;
};

}  // namespace meshwright
