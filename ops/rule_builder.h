#pragma once

#include <map>
#include <optional>
#include <string_view>

#include "ops/rule.h"

namespace meshwright {

// Composes the rule for one op in one graph. It starts with every dimension whole.
class RuleBuilder {
 public:
  RuleBuilder(const Graph& graph, const Op& op);

  const Op& op() const { return op_; }
  // An absent operand has no dimensions.
  const Shape& input(size_t index) const { return shape(op_.inputs.at(index)); }
  const Shape& output(size_t index = 0) const { return shape(op_.outputs.at(index)); }
  DType input_dtype(size_t index) const { return graph_.values[op_.inputs.at(index)].dtype; }
  DType output_dtype() const { return graph_.values[op_.outputs.at(0)].dtype; }
  // An argument that names dimensions of the first input, as non-negative numbers. None gives an empty list.
  Ints dims_arg(size_t index) const;

  int add_factor(int64_t extent, bool splittable = true);
  Rule& rule() { return rule_; }
  // The op has no rule for these arguments.
  void decline() { declined_ = true; }
  bool declined() const { return declined_; }

  // Reads a term for each input and output, as in "mk,kn->mn". Operands with fewer dimensions than their term align
  // to its right, and dimensions of size 1 broadcast. Besides letters a term may hold:
  //   _     a dimension that stays whole
  //   ~     all remaining dimensions, which stay whole
  //   *     all leading dimensions, shared by position from the right
  //   (ab)  one dimension that is a product; `known` gives the extent of `a`. A capital `b` stays whole.
  RuleBuilder& einsum(std::string_view spec, const std::map<char, int64_t>& known = {});
  // Every dimension is shared, as broadcasting pairs them.
  RuleBuilder& pointwise();
  // Among the operands with as many dimensions as the first, shares each that is equal in all and not in `whole`.
  RuleBuilder& except(const Ints& whole);
  // The same, with every dimension whole but this one.
  RuleBuilder& only(int64_t dim);
  // `dims` are reduced, or all dimensions if it is empty. Without a `reduction` they stay whole.
  RuleBuilder& reduce(const Ints& dims, std::optional<Reduction> reduction);

  RuleBuilder& linear(std::vector<std::vector<int>> groups);
  RuleBuilder& addend(int input);
  RuleBuilder& size_arg(char letter, int arg, int element = -1);
  RuleBuilder& flops(int64_t count);
  RuleBuilder& view();

 private:
  struct Operand {
    const Shape* shape;
    OperandFactors* dims;
  };

  const Shape& shape(ValueId value) const;
  std::vector<Operand> operands();
  int letter(int key, int64_t extent);
  DimFactors read_token(std::string_view token, int64_t size, const std::map<char, int64_t>& known);

  const Graph& graph_;
  const Op& op_;
  Rule rule_;
  bool declined_ = false;
  std::map<int, int> letters_;  // To factors. The dimensions under * have the keys -1, -2, ...
};

}  // namespace meshwright
