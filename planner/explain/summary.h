#pragma once

#include <string>

#include "planner/choosing/choice.h"

namespace meshwright {

// The candidates that came closest, each with the reason why it lost.
std::vector<std::string> describe_runners_up(const Choice& choice, const Hardware& hardware);
// 12 ms analysis, 80 ms search, ...
std::string describe_effort(const Stopwatch& watch);

// A choice in a few lines, for a person. What is not known to be a whole training step is called a run.
std::string summarise(const Choice& choice, const Hardware& hardware, const std::vector<std::string>& runners_up,
                      const std::string& effort, const std::string& sizes, bool is_step);

// 1.5 MiB, 12 GiB
std::string spell_bytes(double bytes);
std::string spell_seconds(double seconds);

}  // namespace meshwright
