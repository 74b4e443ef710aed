#pragma once

#include <optional>
#include <string>
#include <vector>

#include "ir/plan.h"

namespace meshwright {

// One loop of an op, as a letter is in einsum.
struct Factor {
  int64_t extent = 1;
  bool splittable = true;
  bool positions = false;   // It runs along an attention's queries.
  bool triangular = false;  // The work grows along it, as it does under a causal mask.
};

// The factors whose product is a dimension, outermost first. A dimension without any must stay whole.
using DimFactors = std::vector<int>;
using OperandFactors = std::vector<DimFactors>;

// All that the planner knows of how an op may be divided. Splitting a factor splits the operands that have it, needs
// the other inputs whole, and leaves the other outputs partial.
struct Rule {
  std::vector<Factor> factors;
  std::vector<OperandFactors> inputs;
  std::vector<OperandFactors> outputs;
  Reduction reduction = Reduction::kSum;
  // Sets of inputs in which the op is linear: when they are partial sums, so are the outputs.
  std::vector<std::vector<int>> linear;
  // An input that is added to a sum, and so must itself be partial when that sum is split.
  std::optional<int> addend;
  std::vector<SizeArg> size_args;
  int64_t flops = 0;  // Of matmuls, convolutions and attention.
  bool view = false;  // It moves no data.
};

// Nothing if the op has no rule, or none for these arguments.
std::optional<Rule> find_rule(const Graph& graph, const Op& op);

// The name under which `op` has its rule or would have one, and all the names that have one.
std::string rule_name(const Op& op);
std::vector<std::string> rule_names();

}  // namespace meshwright
