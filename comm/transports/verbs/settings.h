#pragma once

#include <chrono>
#include <cstdint>

#include "comm/transports/verbs/transport.h"

namespace meshwright::verbs {

// All ranks must have the same.
struct Settings {
  // How many letters may be unread on a peer's connection for letters, and on the one for bulk. Each also holds that
  // many requests in flight. The bulk connection's should keep a fast link busy between two bursts of polling.
  int letter_credits = 32;
  int bulk_credits = 128;
  // How many small messages may go to one peer before it has begun to receive them.
  size_t most_ahead = 64;
  // Of one request, unless some port allows less. Lanes take turns at this size.
  size_t largest_request = size_t{1} << 20;
  // A packet is sent again after 4.096 us x 2^this, here 1.07 s, and a peer is lost after seven tries.
  int ack_timeout = 18;
  std::chrono::milliseconds between_probes{500};
};

std::unique_ptr<Transport> join_with(Rendezvous& rendezvous, const std::string& interface, const Settings& settings);

}  // namespace meshwright::verbs
