// What every transport must do. All ranks run it together.
#pragma once

#include <ostream>

#include "comm/collectives/queues.h"
#include "comm/collectives/rendezvous.h"
#include "ir/wire.h"

namespace meshwright {

// One rank of a transport under test.
class Member {
 public:
  virtual ~Member() = default;

  virtual Queues& queues() = 0;
  // Memory of the device, which the compute queue fills.
  virtual std::shared_ptr<std::byte> upload(const Bytes& bytes) = 0;
  // As it is after the compute queue's work so far. Throws if a transfer has failed.
  virtual Bytes download(const std::byte* start, size_t size) = 0;
};

// Logs each case that has passed, and throws at the first that does not. In the last case the last rank returns early,
// and must then be destroyed for the others to notice.
void run_conformance(Member& member, Rendezvous& rendezvous, std::ostream& log);

}  // namespace meshwright
