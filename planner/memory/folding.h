#pragma once

#include <map>

#include "ir/plan.h"

namespace meshwright {

// When a block is in use, by the positions of its stage's instructions.
struct Life {
  enum class Kind : uint8_t {
    kOnce,         // In a repeated stretch, it is made in the last micro-batch.
    kAccumulator,  // It is made in the first micro-batch.
    kEachMicroBatch,
  };
  static constexpr int kNever = -1;

  int birth = 0;
  Kind kind = Kind::kOnce;
  int death = kNever;
  int sent_at = -1;  // A send that reads it until `window` micro-batches later.
  int window = 0;
};

// Folds the micro-batches of a stage onto the one list of its instructions.
class Folding {
 public:
  struct Extent {
    // Whatever runs while it is in use stands from `lower` up to `upper`.
    int lower = 0;
    int upper = 0;
    int copies = 1;  // The most micro-batches that have it in use at once.
  };

  Folding(const Stage& stage, int micro_batches);

  Extent extent_of(const Life& life);

 private:
  struct Range {
    int begin = 0;
    int end = 0;
    std::vector<int> passes;  // By micro-batch, or the only one.
  };

  int range_at(int position) const;
  int pass_of(int range, int micro_batch) const;
  Extent between(int birth, Life::Kind kind, int death, int window);

  int micro_batches_;
  int instructions_;
  std::vector<Range> ranges_;
  std::map<std::tuple<int, Life::Kind, int, int>, Extent> known_;  // By ranges, and without their first and last parts.
};

}  // namespace meshwright
