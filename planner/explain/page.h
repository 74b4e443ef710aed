#pragma once

#include "planner/choosing/lower.h"

namespace meshwright {

// One HTML page for a step, which runs no script and loads nothing: stages, timeline, memory, and layouts by module.
std::string draw_page(const std::string& summary, const std::vector<const SegmentPlan*>& segments,
                      const std::vector<Module>& modules, const Hardware& hardware);

}  // namespace meshwright
