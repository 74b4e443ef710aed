#pragma once

#include "ops/definition.h"

namespace meshwright::ops {

// (each member's arguments in turn, their op's name, their modules, their origins): the same op on several tables, for
// one kernel. A member has an equal share of the inputs and the outputs. Its inputs are a table, ids and any rows to
// add, or for Distinct only the ids.
struct Batched : View {
  static constexpr const char* kName = "meshwright::batched";
  static constexpr size_t kMostMembers = 32;
  enum class Kind : uint8_t { kLookUp, kAdd, kDistinct };

  // Nothing if it can be no member.
  static std::optional<Kind> kind_of(const std::vector<Buffer>& buffers, const Op& member);
  // Whether an id of the member's may be a gap.
  static bool has_gaps(const Op& member);
  // The number by which the member multiplies the rows that it adds.
  static Arg factor_of(const Op& member);
  // They must have one name.
  static Op of(std::span<const Op> members);

  std::vector<Op> members() const;
  Kind kind() const;
};

}  // namespace meshwright::ops
