#pragma once

#include "ops/definition.h"

// Grouped matmuls and the ops on tables' rows may be routed: their rows travel to the ranks that hold their groups, or
// their ids to those that hold the table's rows. These take any op.
namespace meshwright::ops {

// `inputs` are their states on one axis.
bool routes(const Op& op, std::span<const Sbp> inputs);
std::optional<int> routed_axis(const std::vector<Buffer>& buffers, const Op& op);
// Those of a routed op's inputs and outputs that travel.
std::vector<ValueId> routed_operands(const Op& op);

// The one rank that has any of the op's results, or -1.
int sole_rank(const std::vector<Buffer>& buffers, const Op& op);

// The most rows that a rank takes in one round, where each has `rows` of its own.
constexpr int64_t routing_capacity(int64_t rows) { return rows + rows / 4 + 1; }
// Of the largest piece.
int64_t routed_rows(const std::vector<Buffer>& buffers, const Op& op, int micro_batches);
// What routing takes besides the kernel's own scratch memory.
int64_t routing_scratch(const Plan& plan, const Op& op);

}  // namespace meshwright::ops
