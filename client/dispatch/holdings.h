#pragma once

#include <map>
#include <span>
#include <unordered_map>

#include "ir/layout.h"

namespace meshwright {

// Names a value that lies on the workers, wherever it is moved.
using Handle = int64_t;

// Where the script's values lie, and the memory that they take on each rank. Each rank of a value's mesh counts for its
// largest piece.
class Holdings {
 public:
  struct Held {
    TensorType type;
    Placement placement;
    bool weight = false;
    bool parked = false;  // It lies there for want of a plan, and the next plan may have it anywhere.
  };
  using Values = std::unordered_map<Handle, Held>;

  const Values& values() const { return values_; }
  const Held& at(Handle handle) const { return values_.at(handle); }
  std::vector<Held> of(std::span<const Handle> handles) const;
  void put(Handle handle, Held held);
  // It has been an input of a plan, where it lies.
  void note_use(Handle handle, bool weight);
  // Does nothing for a handle that it does not know.
  void remove(Handle handle);

  // By rank, without the values in `except`.
  std::vector<int64_t> bytes(int ranks, std::span<const Handle> except = {}) const;

 private:
  using Ranks = std::pair<int, int>;  // The first, and the one after the last.

  Values values_;
  std::unordered_map<Handle, std::pair<Ranks, int64_t>> sizes_;
  std::map<Ranks, int64_t> totals_;
};

}  // namespace meshwright
