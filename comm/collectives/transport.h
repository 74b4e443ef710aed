#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "comm/collectives/rendezvous.h"

namespace meshwright {

struct Send {
  int peer = 0;
  std::span<const std::byte> bytes;
};

struct Receive {
  int peer = 0;
  std::span<std::byte> bytes;
};

// Sends and receives that are under way.
class Exchange {
 public:
  virtual ~Exchange() = default;

  // Makes some progress, and says whether all have finished. Throws if a peer is lost.
  virtual bool poll() = 0;
};

// Moves bytes between the ranks of a job. One thread at a time may use it and its exchanges.
class Transport {
 public:
  virtual ~Transport() = default;

  virtual int rank() const = 0;
  // Between two ranks and within one lane, the n-th send of one meets the n-th receive of the other, and both must have
  // the same size. Lanes do not wait for each other.
  virtual std::unique_ptr<Exchange> begin(int lane, const std::vector<Send>& sends,
                                          const std::vector<Receive>& receives) = 0;
  // Names the memory in which nearly all bytes lie, in place of what was named before. Its pages stay as they are until
  // the next call. No exchange may be under way.
  virtual void set_arena(std::span<std::byte> /*arena*/) {}
};

// Loads a transport's module, unless the rank is alone, and joins the other ranks by it. `interface` prefers the
// port that belongs to that network interface, and may be empty.
std::unique_ptr<Transport> join_transport(const char* module, Rendezvous& rendezvous, const std::string& interface);

// What such a module has for it.
extern "C" [[gnu::visibility("default")]] Transport* meshwright_join(Rendezvous& rendezvous,
                                                                     const std::string& interface);

}  // namespace meshwright
