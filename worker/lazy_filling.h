#pragma once

#include "comm/files/parts.h"
#include "worker/offload/lazy_rows.h"

namespace meshwright {

// Gives a lazy table, which is `piece` of a value, what it has in common with some rows of a stored part. Those follow
// each other in the part's file, and `rows` are their ascending numbers within its region.
void overlay_rows(LazyRows& table, const Region& piece, const FilePart& part, std::span<const int64_t> rows);

}  // namespace meshwright
