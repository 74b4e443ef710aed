#pragma once

#include <vector>

#include "comm/control/channel.h"

namespace meshwright {

// Connects to all nodes at once, running `loop` meanwhile. Throws an Error that names every node that failed.
std::vector<OwnedChannel> connect_all(EventLoop& loop, const std::vector<Endpoint>& nodes, const Secret& secret);

}  // namespace meshwright
