#pragma once

#include <optional>

#include "autoparallel/signature.h"
#include "ir/hardware.h"
#include "ir/plan.h"

namespace meshwright {

// The conversion between two states of one axis. Nothing if they place the same elements.
// Between two kinds of partial value it is the all-reduce that must come first.
std::optional<BoxingKind> boxing_between(const Sbp& from, const Sbp& to, int ranks);

// Predicts seconds on the rank with the largest share, which the others wait for.
class CostModel {
 public:
  explicit CostModel(const Hardware& hardware) : hardware_(hardware) {}

  int ranks() const { return hardware_.ranks; }
  double compute(const Graph& graph, const Op& op, const std::optional<Rule>& rule, const Signature& signature) const;
  // `dense` is false for a view, which must be copied into order before it can be cut up.
  double boxing(const TensorType& type, const Sbp& from, const Sbp& to, bool dense = true) const;
  double upload(const TensorType& type, const Sbp& to) const;

 private:
  double piece_bytes(const TensorType& type, const Sbp& sbp) const;

  Hardware hardware_;
};

}  // namespace meshwright
