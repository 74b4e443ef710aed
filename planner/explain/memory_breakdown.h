#pragma once

#include "planner/choosing/trials.h"

namespace meshwright {

// One kind of thing that fills a device.
struct Contents {
  std::string kind;
  int64_t bytes = 0;
  std::vector<std::pair<std::string, int64_t>> modules;  // The largest first. Repeated layers count as one, with a *.
};

// For the fullest device at its peak, the largest first. They add up to the peak.
std::vector<Contents> break_down_memory(const Choice& choice);

}  // namespace meshwright
