#pragma once

#include "client/dispatch/stored.h"

namespace meshwright {

// All the script's values at one point in the journal, and where on the nodes' disks each piece of them lies.
//
// Each node writes each distinct piece that it holds once, so new workers restore without the network. A piece that
// only one node holds is also copied to the next node, so the loss of any one node loses nothing.
//
// Of an offloaded table it may have only the rows that have changed since an earlier one, its base.
class Snapshot {
 public:
  // That of a job which has not begun.
  Snapshot() = default;
  // Only one that is given the last may build on others, or serve as a base itself.
  Snapshot(int64_t id, Roster roster, Holdings::Values values, const Snapshot* last = nullptr);

  int64_t id() const { return id_; }
  const Roster& roster() const { return roster_; }
  const Holdings::Values& values() const { return values_; }
  // As written, without the copies.
  int64_t bytes() const { return bytes_; }
  // By rank, for those that write.
  const std::map<int, wire::SaveT>& orders() const { return orders_; }
  void note_uncopied(int file);
  void note_changes(int file, const std::vector<wire::Changed>& pieces);
  std::vector<int64_t> bases() const;

  // These throw if a piece was only on nodes that have gone. The first is for a roster with as many ranks.
  wire::FillT restore_on(int rank, const Roster& now) const;
  Stored stored(Handle handle) const;

 private:
  struct Place {
    int file = 0;
    int64_t offset = 0;
    int64_t bytes = 0;
  };

  Stored::Part part_of(Handle handle, int original, Region region) const;
  size_t buddy_of(int file) const { return (roster_.node_of(file) + 1) % roster_.nodes.size(); }

  int64_t id_ = -1;
  Roster roster_;
  Holdings::Values values_;
  std::map<std::pair<Handle, int>, std::vector<Place>> places_;  // By value and original: one for each node with it.
  std::map<int, wire::SaveT> orders_;
  std::map<std::pair<Handle, int>, wire::Changed> changes_;  // By value and file.
  int64_t bytes_ = 0;
  bool is_copied_ = true;
};

}  // namespace meshwright
