#include "planner/memory/arena.h"

#include <algorithm>
#include <numeric>

#include "ops/offloading.h"

namespace meshwright {
namespace {

constexpr double kCompressionEffort = 0.25;

}  // namespace

Footprint lay_out_arena(Plan& plan, Stage& stage, const BlockHints& hints, const ScratchTable& scratch, int64_t room) {
  const std::vector<Allocation> allocations = assign_blocks(plan, stage, hints);
  stage.scratch_bytes = scratch.most_bytes(plan, stage);
  Footprint footprint{stage.scratch_bytes};
  for (const Binding& input : plan.inputs) {
    const Buffer& buffer = plan.buffers[input.buffer];
    if (stage.mesh.contains(buffer.mesh.first) && !buffer.offloaded) footprint.own += stage.blocks[buffer.block].bytes;
  }
  for (const BufferId table : ops::offloaded_tables(plan, stage))
    footprint.own += ops::least_cache_bytes(plan.buffers[table]);
  std::vector<int64_t> live(stage.instructions.size() + 2);
  for (const Allocation& allocation : allocations) {
    live[allocation.lower] += allocation.bytes;
    live[allocation.upper] -= allocation.bytes;
  }
  std::partial_sum(live.begin(), live.end(), live.begin());
  const int64_t busiest = std::ranges::max_element(live) - live.begin();
  for (const Allocation& allocation : allocations)
    footprint.at_peak.push_back(allocation.bytes > 0 && allocation.lower <= busiest && busiest < allocation.upper);

  Packing packing = pack(allocations);
  room -= footprint.own;
  if (packing.height > room && live[busiest] <= room)
    packing = compress(allocations, std::move(packing), room, kCompressionEffort);
  for (size_t block = 0; block < allocations.size(); ++block) stage.blocks[block].offset = packing.offsets[block];
  stage.arena_bytes = packing.height;
  footprint.own += packing.height;
  footprint.in_arena = std::move(live);
  return footprint;
}

}  // namespace meshwright
