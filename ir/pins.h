#pragma once

#include <cstdint>
#include <optional>

namespace meshwright {

// The order in which a stage takes its micro-batches.
enum class Schedule : uint8_t { kGpipe, kOneForwardOneBackward, kZeroBubble };

constexpr const char* name_of(Schedule schedule) {
  if (schedule == Schedule::kGpipe) return "gpipe";
  return schedule == Schedule::kZeroBubble ? "zero_bubble" : "1f1b";
}

// Whether the backward pass makes the forward pass's values again, instead of finding them kept.
enum class Recompute : uint8_t { kAuto, kNever, kAlways };

// The choices that the user has taken from the planner.
struct Pins {
  std::optional<int> data;    // Ranks that divide the batch.
  std::optional<int> tensor;  // Ranks that divide the weights' matmuls.
  std::optional<int> pipeline;
  std::optional<int> micro_batches;
  std::optional<Schedule> schedule;
  std::optional<int> zero;
  std::optional<int64_t> random_plan;
  std::optional<int64_t> memory_limit;  // For each device.
  Recompute recompute = Recompute::kAuto;
};

}  // namespace meshwright
