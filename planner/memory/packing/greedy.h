#pragma once

#include <optional>

#include "planner/memory/packing/chance.h"
#include "planner/memory/packing/waiting.h"

namespace meshwright::packing {

// How blocks are ranked, and how the ranking learns from blocks that end too high.
struct Recipe {
  enum class Measure { kLength, kLateEnd, kEarlyBeginning };

  Measure measure = Measure::kLength;
  std::optional<int> size_roots;  // If given, the measure is multiplied by the rooted size.
  double stretch = 1;    // The length that one pass adds to the sections that overflowed. All together start at 1.
  double promotion = 0;  // The most that one pass adds to the rank of a block that overflowed, as a share of it.
  double noise = 0;      // The most that chance adds to a rank for one pass, as a share of it.

  static Recipe any(Random& random);
};

// Fills the skyline again and again. Sections where it overflows count as longer the next time, so that the blocks in
// them are placed sooner and leave fewer gaps there.
class Greedy {
 public:
  explicit Greedy(const Problem& problem) : problem_(problem), waiting_(problem) {}

  void start(const Recipe& recipe);
  // Learns from the blocks that end above `goal`, which is at least the peak.
  Offsets pass(int64_t goal, Random& random);
  int64_t work() const { return work_ + 4 * waiting_.visits(); }

 private:
  std::vector<int> ranking(Random& random) const;
  void learn(const Offsets& offsets, int64_t goal, Random& random);

  const Problem& problem_;
  Waiting waiting_;
  Recipe recipe_;
  std::vector<double> lengths_;  // By section.
  std::vector<double> factors_;  // By block.
  int64_t work_ = 0;
};

}  // namespace meshwright::packing
