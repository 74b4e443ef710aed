#pragma once

#include "comm/collectives/queues.h"
#include "comm/collectives/rendezvous.h"

namespace meshwright {

// Queues on a device's streams, joined by the NCCL that this process has loaded. Throws if it has none. Both arguments
// must outlive them.
std::unique_ptr<Queues> open_nccl_queues(Streams& streams, Rendezvous& rendezvous);

}  // namespace meshwright
