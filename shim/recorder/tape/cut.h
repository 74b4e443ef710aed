#pragma once

#include <functional>

#include "shim/recorder/tape/segment.h"

namespace meshwright {

// A segment, with what one run of it needs.
struct Cut {
  Segment segment;
  std::vector<ValuePtr> inputs;
  std::vector<ValuePtr> outputs;  // They have lost their recipes, and must now be made resident.
  std::vector<Scalar> scalars;
  std::vector<StepNote> notes;
  MathMode math;                // It takes a liberty only if every step allows that.
  int64_t complete_before = 0;  // With it, all that was recorded before the node of this number has been cut out.
};

// Takes out `nodes` and all that they depend on. `pending` lists every value that has a recipe, oldest first. Those
// that the segment computes and that anything else refers to are offered to `keep`, newest first. If it agrees they
// become outputs, and otherwise they keep their recipes.
Cut cut_out(std::vector<std::shared_ptr<Node>> nodes, const std::vector<std::weak_ptr<Value>>& pending,
            const std::function<bool(const ValuePtr&)>& keep);

}  // namespace meshwright
