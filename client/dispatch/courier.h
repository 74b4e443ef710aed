#pragma once

#include "client/dispatch/heap.h"
#include "client/dispatch/pieces.h"
#include "client/dispatch/stored.h"
#include "client/dispatch/uplink.h"

namespace meshwright {

// Brings values' bytes to their ranks, and back to the script.
class Courier {
 public:
  Courier(Uplink& uplink, const Arithmetic& arithmetic) : uplink_(uplink), arithmetic_(arithmetic) {}

  // It does not wait for the workers to take it. What it adds to `lent` must be held until they have.
  void upload(Handle handle, const Holdings::Held& value, const Upload& upload, std::vector<Blob>& lent);
  // From the nodes' shelves, or the user's files. A rank that does not see those gets its piece from here, a chunk at a
  // time. Afterwards they may change. Throws if one has changed already.
  void load(Handle handle, const Holdings::Held& value, const Stored& stored);
  Terms read(Handle handle, const Holdings::Held& value);
  // What is read at every step fits the holes of the step before, which would only have to be faulted in again.
  void note_step() { heap_.reset(); }

 private:
  // The distinct pieces of a node's ranks.
  struct NodeShare {
    size_t node = 0;
    std::vector<Slice> pieces;
    size_t bytes = 0;
    std::optional<size_t> offset;  // If they follow each other in the whole.
  };

  const std::vector<NodeShare>& shares_of(const Holdings::Held& value);
  void scatter(Handle handle, const Holdings::Held& value, const NodeShare& share, const Blob& whole);
  void upload_piece(Handle handle, const Holdings::Held& value, int rank, const Blob& whole, std::vector<Blob>& lent);
  void stream_piece(Handle handle, const Holdings::Held& value, int rank, const Stored& stored);
  std::map<int, Blob> collect(Handle handle, const Holdings::Held& value);

  Uplink& uplink_;
  const Arithmetic& arithmetic_;
  HeapTrimmer heap_;
  std::map<std::pair<TensorType, Placement>, std::vector<NodeShare>> shares_;
};

}  // namespace meshwright
