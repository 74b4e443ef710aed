#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

namespace meshwright {

struct Send {
  int peer = 0;
  std::span<const std::byte> bytes;
};

struct Receive {
  int peer = 0;
  std::span<std::byte> bytes;
};

// Moves bytes between the ranks of a job. One thread at a time may use it.
class Transport {
 public:
  virtual ~Transport() = default;

  virtual int rank() const = 0;
  // Returns when all have finished, which they may do in any order. Between two ranks, the n-th send of one meets the
  // n-th receive of the other, and both must have the same size. Throws if a peer is lost.
  virtual void exchange(const std::vector<Send>& sends, const std::vector<Receive>& receives) = 0;
  // Says whether the rank has nothing to do but wait for its exchanges. Any thread may call it.
  virtual void set_urgent(bool /*urgent*/) {}
};

// Joins the MPI world that the daemons' PMIx servers describe, and throws unless it has `ranks` ranks.
std::unique_ptr<Transport> join_mpi(int ranks);

}  // namespace meshwright
