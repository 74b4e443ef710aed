#include "planner/memory/arena.h"

#include <algorithm>
#include <numeric>

#include "ops/offloading.h"

namespace meshwright {
namespace {

constexpr double kCompressionEffort = 0.25;

// The blocks of the buffers that lie on one rank, or with -1 the others.
struct Lot {
  std::vector<int> blocks;
  std::vector<Allocation> allocations;
  std::vector<int64_t> live;  // By instruction.
};

std::map<int, Lot> lots_by_rank(const Plan& plan, const Stage& stage, const std::vector<Allocation>& allocations) {
  std::vector<int> ranks(allocations.size(), -1);
  for (const Buffer& buffer : plan.buffers) {
    if (buffer.block >= 0 && stage.mesh.contains(buffer.mesh.first)) ranks[buffer.block] = buffer.sole_rank();
  }
  std::map<int, Lot> lots = {{-1, {}}};
  for (int block = 0; block < std::ssize(allocations); ++block) {
    lots[ranks[block]].blocks.push_back(block);
    lots[ranks[block]].allocations.push_back(allocations[block]);
  }
  for (auto& [rank, lot] : lots) {
    lot.live.resize(stage.instructions.size() + 2);
    for (const Allocation& allocation : lot.allocations) {
      lot.live[allocation.lower] += allocation.bytes;
      lot.live[allocation.upper] -= allocation.bytes;
    }
    std::partial_sum(lot.live.begin(), lot.live.end(), lot.live.begin());
  }
  return lots;
}

int64_t bytes_beside_arena(const Plan& plan, const Stage& stage) {
  FullestRank held;
  for (const Binding& input : plan.inputs) {
    const Buffer& buffer = plan.buffers[input.buffer];
    if (stage.mesh.contains(buffer.mesh.first) && !buffer.offloaded)
      held.add(buffer.sole_rank(), stage.blocks[buffer.block].bytes);
  }
  for (const BufferId table : ops::offloaded_tables(plan, stage))
    held.add(plan.buffers[table].sole_rank(), ops::least_cache_bytes(plan.buffers[table]));
  return held.bytes() + stage.scratch_bytes;
}

}  // namespace

// What lies on single ranks shares the room below the rest.
Footprint lay_out_arena(Plan& plan, Stage& stage, const BlockHints& hints, const ScratchTable& scratch, int64_t room) {
  const std::vector<Allocation> allocations = assign_blocks(plan, stage, hints);
  stage.scratch_bytes = scratch.most_bytes(plan, stage);
  Footprint footprint{bytes_beside_arena(plan, stage)};
  std::map<int, Lot> lots = lots_by_rank(plan, stage, allocations);
  const Lot shared = std::move(lots.extract(-1).mapped());
  auto place = [&](const Lot& lot, const Packing& packing, int64_t base) {
    for (size_t index = 0; index < lot.blocks.size(); ++index) {
      Block& block = stage.blocks[lot.blocks[index]];
      block.offset = block.input < 0 ? base + packing.offsets[index] : 0;
    }
    stage.arena_bytes = std::max(stage.arena_bytes, base + packing.height);
  };
  stage.arena_bytes = 0;
  footprint.in_arena = shared.live;
  for (const auto& [rank, lot] : lots) {
    place(lot, pack(lot.allocations), 0);
    for (size_t position = 0; position < lot.live.size(); ++position)
      footprint.in_arena[position] = std::max(footprint.in_arena[position], shared.live[position] + lot.live[position]);
  }
  const int64_t busiest = std::ranges::max_element(footprint.in_arena) - footprint.in_arena.begin();
  for (const Allocation& allocation : allocations)
    footprint.at_peak.push_back(allocation.bytes > 0 && allocation.lower <= busiest && busiest < allocation.upper);

  Packing packing = pack(shared.allocations);
  room -= footprint.own + stage.arena_bytes;
  if (packing.height > room && std::ranges::max(shared.live) <= room)
    packing = compress(shared.allocations, std::move(packing), room, kCompressionEffort);
  place(shared, packing, stage.arena_bytes);
  footprint.own += stage.arena_bytes;
  return footprint;
}

}  // namespace meshwright
