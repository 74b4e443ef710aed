#pragma once

#include <map>

#include "ir/plan.h"
#include "planner/memory/packing/packing.h"

namespace meshwright {

struct BlockHints {
  // By output, or empty: it holds a block of its own from the start, so that a first step needs as much memory as the
  // later ones.
  std::vector<bool> born;
  std::map<BufferId, BufferId> replaces;  // For a fused op's result: the operand that the script wrote it over.
  bool has_collectives = false;
};

// Gives a stage's buffers and conversions their blocks, and returns for each block the positions during which it is in
// use. Blocks whose positions do not overlap are never in use at once, in whatever order the micro-batches take their
// passes.
//
// A view shares its source's block, and a result that may overwrite a dying operand takes that operand's. An output
// takes the memory of an input of its own kind that has died before it.
std::vector<Allocation> assign_blocks(Plan& plan, Stage& stage, const BlockHints& hints);

}  // namespace meshwright
