#include "ops/routing.h"

#include "ops/indexing.h"
#include "ops/matrices.h"
#include "ops/registry.h"

namespace meshwright::ops {
namespace {

// The inputs that say where each row goes, and what a rank holds. Nothing for an op that is never routed.
std::optional<std::pair<size_t, size_t>> deciding_inputs(const Op& op) {
  if (is<Grouped>(op)) return {{Grouped::kGroups, Grouped::kHeld}};
  if (is<RowAccess>(op)) return {{RowAccess::kIds, RowAccess::kTable}};
  return std::nullopt;
}

bool meet(const Sbp& keys, const Sbp& held) { return keys.is_split() && held.is_split() && !held.is_sole(); }

}  // namespace

bool routes(const Op& op, std::span<const Sbp> inputs) {
  const auto deciding = deciding_inputs(op);
  return deciding && meet(inputs[deciding->first], inputs[deciding->second]);
}

std::optional<int> routed_axis(const std::vector<Buffer>& buffers, const Op& op) {
  const auto deciding = deciding_inputs(op);
  if (!deciding) return std::nullopt;
  const Layout& keys = buffers[op.inputs.at(deciding->first)].layout;
  for (int axis = 0; axis < std::ssize(keys); ++axis) {
    if (meet(keys[axis], buffers[op.inputs.at(deciding->second)].layout.at(axis))) return axis;
  }
  return std::nullopt;
}

std::vector<ValueId> routed_operands(const Op& op) {
  if (is<Grouped>(op)) return Grouped{{op}}.row_operands();
  return {op.inputs.at(RowAccess::kIds), RowAccess{{op}}.rows()};
}

int sole_rank(const std::vector<Buffer>& buffers, const Op& op) {
  auto rank_of = [&](BufferId id) { return id == kNoValue ? -1 : buffers[id].sole_rank(); };
  const int first = op.outputs.empty() ? -1 : rank_of(op.outputs[0]);
  return std::ranges::all_of(op.outputs, [&](BufferId id) { return rank_of(id) == first; }) ? first : -1;
}

int64_t routed_rows(const std::vector<Buffer>& buffers, const Op& op, int micro_batches) {
  return product(buffers[op.inputs.at(deciding_inputs(op).value().first)].largest_shape(micro_batches));
}

// Each operand is there in the order of its owners and as a round's rows, which are more than the kernel was measured
// on. Sorting takes some copies of the keys.
int64_t routing_scratch(const Plan& plan, const Op& op) {
  constexpr int64_t kKeyCopies = 8;
  if (!routed_axis(plan.buffers, op)) return 0;
  const int64_t rows = std::max<int64_t>(routed_rows(plan.buffers, op, plan.micro_batches), 1);
  int64_t bytes = kKeyCopies * Block::aligned(rows * int64_t{sizeof(int64_t)});
  for (const BufferId id : routed_operands(op)) bytes += Block::aligned(largest_bytes(plan, id));
  const int64_t terms = is<MatmulPerGroup>(op) ? largest_bytes(plan, op.outputs[0]) : 0;
  return 2 * routing_capacity(rows) * ((bytes + rows - 1) / rows) + terms;
}

}  // namespace meshwright::ops
