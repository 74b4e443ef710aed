#pragma once

#include "comm/control/channel.h"

namespace meshwright {

struct Dial {
  Endpoint endpoint;
  Secret secret;
  std::function<void(std::shared_ptr<Channel>, const Refusal&)> done;
};

// As `connect`, a few dozen at a time. One thread makes all the handshakes, so a thousand that began together would use
// up each other's time.
void connect_all(EventLoop& loop, std::vector<Dial> dials);

}  // namespace meshwright
