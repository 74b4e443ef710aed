#pragma once

#include <string>

#include "comm/collectives/rendezvous.h"
#include "comm/collectives/transport.h"

namespace meshwright {

// Connects all ranks over InfiniBand or RoCE. `interface` prefers the port that belongs to that network interface, and
// may be empty. Throws with what this node lacks.
std::unique_ptr<Transport> join_verbs(Rendezvous& rendezvous, const std::string& interface);

}  // namespace meshwright
