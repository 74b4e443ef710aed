#pragma once

#include <vector>

#include "autoparallel/analysis/provenance.h"

namespace meshwright {

// What it means to split a factor.
enum class FactorKind : uint8_t { kOther, kBatch, kWeight, kPosition };

// Groups the splits that ops carry from one value to the next. A class is one loop of the whole graph, such as the
// batch or one layer's heads. Splits with an extent of 1 belong to none.
//
// The batch is the class that indexes no weight and divides the most work; on a tie, the outermost with `wanted_rows`.
// Work that shares nothing with it, such as a second forward pass, has a batch of its own. Where there is only one row,
// its positions are the batch.
class FactorClasses {
 public:
  struct Loop {
    Sbp split;  // As in Signature.
    FactorKind kind = FactorKind::kOther;
  };

  FactorClasses(const Graph& graph, const RefinedRules& refined, const std::vector<Provenance>& provenance,
                int64_t wanted_rows);

  const std::vector<Loop>& loops(size_t op) const { return loops_[op]; }
  // A split that takes in several classes counts as the outermost of them.
  FactorKind kind(size_t op, const Sbp& loop) const;
  bool has_batch(size_t op) const;
  // Of the largest batch. 0 if there is none.
  int64_t rows() const { return rows_; }
  // Of the longest row that an attention could divide. 0 if there is none.
  int64_t positions() const { return positions_; }
  bool batch_is_positions() const { return batch_is_positions_; }

 private:
  std::vector<std::vector<Loop>> loops_;
  int64_t rows_ = 0;
  int64_t positions_ = 0;
  bool batch_is_positions_ = false;
};

}  // namespace meshwright
