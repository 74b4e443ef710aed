#pragma once

#include <string>

#include "planner/choosing/lower.h"

namespace meshwright {

// Every op of a plan under its module, with its ranks, its results' shapes, and the SBP of its inputs and results.
std::string describe_by_module(const SegmentPlan& segment, const std::vector<Module>& modules);

struct ModuleOps {
  std::string title;
  std::string lines;
};
// The same, in parts.
std::vector<ModuleOps> list_by_module(const SegmentPlan& segment, const std::vector<Module>& modules);

}  // namespace meshwright
