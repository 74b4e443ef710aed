#pragma once

#include <map>
#include <span>
#include <unordered_map>

#include "ir/layout.h"

namespace meshwright {

// Names a value that lies on the workers.
using Handle = int64_t;

// Counts the memory that the script's values take on each rank. Each rank of a value's mesh counts for its largest
// piece.
class Holdings {
 public:
  void add(Handle handle, const TensorType& type, const Placement& placement);
  // Does nothing for a handle that it does not know.
  void remove(Handle handle);

  // By rank, without the values in `except`.
  std::vector<int64_t> bytes(int ranks, std::span<const Handle> except) const;

 private:
  using Ranks = std::pair<int, int>;  // The first, and the one after the last.

  std::unordered_map<Handle, std::pair<Ranks, int64_t>> values_;
  std::map<Ranks, int64_t> totals_;
};

}  // namespace meshwright
