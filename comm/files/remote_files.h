#pragma once

#include <chrono>
#include <map>
#include <optional>

#include "comm/control/channel.h"

namespace meshwright {

// Reads from the shelves of other nodes. It blocks, and one thread at a time may use it.
class RemoteFiles {
 public:
  // `patience` is in seconds, for each answer.
  RemoteFiles(Secret key, double patience) : key_(std::move(key)), patience_(patience) {}

  // Throws a LinkError if the node does not answer.
  void read(const std::string& node, const std::string& name, int64_t offset, std::span<std::byte> into);

 private:
  struct Peer {
    OwnedChannel channel;
    std::optional<Message> answer;
    std::string problem;
    std::chrono::steady_clock::time_point last_used;
  };

  Peer& reach(const std::string& node);

  Secret key_;
  double patience_;
  EventLoop loop_;
  std::map<std::string, Peer> peers_;
};

}  // namespace meshwright
