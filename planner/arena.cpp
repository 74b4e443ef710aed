#include "planner/arena.h"

#include <algorithm>
#include <numeric>

namespace meshwright {
namespace {

constexpr double kCompressionEffort = 0.25;

}  // namespace

Footprint lay_out_arena(Plan& plan, Stage& stage, const BlockHints& hints, const ScratchTable& scratch, int64_t room) {
  const std::vector<Tenant> tenants = assign_blocks(plan, stage, hints);
  stage.scratch_bytes = scratch.most_bytes(plan, stage);
  Footprint footprint{stage.scratch_bytes};
  for (const Binding& input : plan.inputs) {
    const Buffer& buffer = plan.buffers[input.buffer];
    if (stage.mesh.contains(buffer.mesh.first)) footprint.own += stage.blocks[buffer.block].bytes;
  }
  std::vector<int64_t> live(stage.instructions.size() + 2);
  for (const Tenant& tenant : tenants) {
    live[tenant.lower] += tenant.bytes;
    live[tenant.upper] -= tenant.bytes;
  }
  std::partial_sum(live.begin(), live.end(), live.begin());
  const int64_t busiest = std::ranges::max_element(live) - live.begin();
  for (const Tenant& tenant : tenants)
    footprint.at_peak.push_back(tenant.bytes > 0 && tenant.lower <= busiest && busiest < tenant.upper);

  Packing packing = pack(tenants);
  room -= footprint.own;
  if (packing.height > room && live[busiest] <= room)
    packing = compress(tenants, std::move(packing), room, kCompressionEffort);
  for (size_t block = 0; block < tenants.size(); ++block) stage.blocks[block].offset = packing.offsets[block];
  stage.arena_bytes = packing.height;
  footprint.own += packing.height;
  footprint.in_arena = std::move(live);
  return footprint;
}

}  // namespace meshwright
