#pragma once

#include "ops/definition.h"

namespace meshwright::ops {

// (inputs, formula, members, numbers...): a chain of pointwise ops, as in ops/formula.h. It applies its formula once
// for each member, which has an equal share of the inputs, the numbers and the outputs.
//
// With sums it has one member, and ends with a count and dims: so many of its last results are summed over those
// dimensions, and are row-major.
struct Fused : View {
  static constexpr const char* kPlain = "meshwright::fused";
  static constexpr const char* kWithSums = "meshwright::fused_sums";
  enum Argument : uint8_t { kInputs, kFormula, kMembers, kNumbers };

  static bool matches(const Op& op);
  // Makes the last results of a plain one `sums`, which are their sums over `dims`.
  static void add_sums(Op& fused, std::span<const ValueId> sums, const Ints& dims);
  // Adds the members of `other`, which must have the same formula.
  static void join_members(Op& fused, const Op& other);

  bool has_sums() const;
  size_t sums() const { return has_sums() ? op.arg<int64_t>(op.args.size() - 2) : 0; }
  const Ints& summed_dims() const { return op.arg<Ints>(op.args.size() - 1); }
  // The outputs that are no sums.
  std::span<const ValueId> elementwise() const { return std::span(op.outputs).first(op.outputs.size() - sums()); }
  const Ints& code() const { return op.arg<Ints>(kFormula); }
  int64_t members() const { return op.arg<int64_t>(kMembers); }
  std::span<const Arg> numbers() const {
    return std::span(op.args).first(op.args.size() - (has_sums() ? 2 : 0)).subspan(kNumbers);
  }
  // One member's part of the inputs, the numbers or the outputs.
  template <class Items>
  auto share(const Items& items, int64_t member) const {
    const size_t each = items.size() / members();
    return std::span(items).subspan(member * each, each);
  }
};

inline bool is_fused_without_sums(const Op& op) { return is<Fused>(op) && !Fused{{op}}.has_sums(); }

}  // namespace meshwright::ops
