#pragma once

#include "ops/definition.h"

// The ops that can work on offloaded operands, which are then never on the device as a whole. A RowAccess does so by
// way of a cache there.
namespace meshwright::ops {

// One that streams does so in parts of about this size, or of one row.
constexpr int64_t kStreamedBytes = int64_t{1} << 20;

// A large matrix that is made from nothing is not made until it is needed, and a table only row by row. That takes
// scratch memory in any instruction that touches it.
constexpr int64_t kRecipeScratchBytes = int64_t{1} << 20;
bool may_be_lazy(const Buffer& buffer);

// It is pointwise, and each of its operands is either one number or lies as its results do.
bool can_stream(const Plan& plan, const Op& op);
bool has_offloaded_operands(const Plan& plan, const Op& op);

int64_t row_bytes(const Buffer& buffer);
// What a plan sets aside for an offloaded table's cache. A worker adds what the plan leaves free.
int64_t least_cache_bytes(const Buffer& table);
int64_t scratch_for_offloaded(const Plan& plan, const Op& op);
// Each once, however many ops touch its versions.
std::vector<BufferId> offloaded_tables(const Plan& plan, const Stage& stage);

}  // namespace meshwright::ops
