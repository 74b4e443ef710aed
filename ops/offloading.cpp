#include "ops/offloading.h"

#include <algorithm>
#include <set>

#include "ops/fused.h"
#include "ops/indexing.h"
#include "ops/registry.h"
#include "ops/routing.h"
#include "ops/sources.h"

namespace meshwright::ops {

bool may_be_lazy(const Buffer& buffer) {
  constexpr int64_t kLeastBytes = int64_t{8} << 20;
  constexpr int64_t kWidest = 1 << 13;
  return buffer.offloaded && buffer.type.rank() == 2 && buffer.type.shape[1] <= kWidest &&
         buffer.type.bytes() >= kLeastBytes && std::ranges::none_of(buffer.layout, &Sbp::is_partial);
}

bool can_stream(const Plan& plan, const Op& op) {
  if (!is<Draw>(op) && !(is_fused_without_sums(op) && Fused{{op}}.members() == 1)) return false;
  const Buffer& model = plan.buffers[op.outputs.at(0)];
  auto is_alike = [&](BufferId id) {
    const Buffer& buffer = plan.buffers[id];
    return buffer.type.shape == model.type.shape && buffer.layout == model.layout && !buffer.micro_batch;
  };
  auto suits = [&](BufferId id) { return is_alike(id) || plan.buffers[id].type.elements() == 1; };
  return model.type.elements() > 1 && std::ranges::all_of(op.inputs, suits) &&
         std::ranges::all_of(op.outputs, is_alike);
}

bool has_offloaded_operands(const Plan& plan, const Op& op) {
  auto is_offloaded = [&](BufferId id) { return id != kNoValue && plan.buffers[id].offloaded; };
  return std::ranges::any_of(op.inputs, is_offloaded) || std::ranges::any_of(op.outputs, is_offloaded);
}

int64_t row_bytes(const Buffer& buffer) {
  const Shape shape = buffer.largest_shape(1);
  return product(std::span(shape).subspan(1)) * item_size(buffer.type.dtype);
}

int64_t least_cache_bytes(const Buffer& table) {
  constexpr int64_t kLeastRows = 64;
  return Block::aligned(kLeastRows * row_bytes(table));
}

// Rows go in and out of a cache by way of a copy, and each has a few numbers of 8 bytes meanwhile.
int64_t scratch_for_offloaded(const Plan& plan, const Op& op) {
  if (!is<RowAccess>(op)) {
    const Buffer& model = plan.buffers[op.outputs.at(0)];
    const int64_t part = std::min(std::max(kStreamedBytes, row_bytes(model)), model.largest_bytes(1));
    const int64_t elements = part / item_size(model.type.dtype);
    int64_t bytes = 0;
    for (const auto* operands : {&op.inputs, &op.outputs}) {
      for (const BufferId id : *operands) bytes += Block::aligned(elements * item_size(plan.buffers[id].type.dtype));
    }
    return is<Draw>(op) ? 4 * bytes : bytes;  // It may draw in a wider type first.
  }
  const Shape ids = plan.buffers[op.inputs.at(1)].largest_shape(plan.micro_batches);
  return 2 * Block::aligned(largest_bytes(plan, RowAccess{{op}}.rows())) + 4 * Block::aligned(product(ids) * 8) +
         routing_scratch(plan, op);
}

std::vector<BufferId> offloaded_tables(const Plan& plan, const Stage& stage) {
  std::vector<BufferId> tables;
  std::set<BufferId> seen;
  for (const Instruction& instruction : stage.instructions) {
    const auto* compute = std::get_if<Compute>(&instruction.action);
    if (compute == nullptr || !is<RowAccess>(compute->op) || !plan.buffers[compute->op.inputs.at(0)].offloaded)
      continue;
    if (seen.insert(compute->op.inputs[0]).second) tables.push_back(compute->op.inputs[0]);
    seen.insert(compute->op.outputs.at(0));
  }
  return tables;
}

}  // namespace meshwright::ops
