#pragma once

#include <array>
#include <cstdint>
#include <optional>

namespace meshwright {

// The order in which a stage takes its micro-batches.
enum class Schedule : uint8_t { kGpipe, kOneForwardOneBackward, kZeroBubble, kInterleaved };

constexpr const char* name_of(Schedule schedule) {
  constexpr std::array kNames = {"gpipe", "1f1b", "zero_bubble", "interleaved"};
  return kNames.at(static_cast<size_t>(schedule));
}

// Whether the backward pass makes the forward pass's values again, instead of finding them kept.
enum class Recompute : uint8_t { kAuto, kNever, kAlways };

// Whether values may lie in the next tier of memory: host memory below a GPU's, and the disk below that.
enum class Offload : uint8_t { kAuto, kNever, kAlways };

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
  std::optional<int> expert;   // Of the ranks that divide the batch, those that divide the experts.
  std::optional<int> context;  // Ranks that divide a row's positions.
  Offload offload = Offload::kNever;

  bool may_offload() const { return offload != Offload::kNever; }
  bool has_degrees() const { return data || tensor || pipeline || expert || context; }
  void release_degrees() { data = tensor = pipeline = expert = context = std::nullopt; }
};

}  // namespace meshwright
