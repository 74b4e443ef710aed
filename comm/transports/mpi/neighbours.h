#pragma once

#include <vector>

#include "comm/collectives/rendezvous.h"

namespace meshwright {

// Knows which of the ranks on this machine have ended. Of the others only their daemons can tell.
class Neighbours {
 public:
  explicit Neighbours(Rendezvous& rendezvous);

  bool has_ended(int rank) const;

 private:
  std::vector<int> processes_;  // By rank. 0 for one that cannot be seen from here.
};

}  // namespace meshwright
