#pragma once

#include "comm/transports/verbs/peer.h"

namespace meshwright::verbs {

// One rank's device, and its connections to all ranks, itself among them.
class Network {
 public:
  // Returns once every rank has reached every other.
  Network(Rendezvous& rendezvous, const std::string& interface, const Settings& settings);

  Peer& peer(int rank);
  void set_arena(std::span<std::byte> arena);
  // The arena's if it holds the bytes, or else one for them alone.
  std::shared_ptr<const ibv_mr> region_for(std::span<const std::byte> bytes, bool writable);
  // Takes all completions, and posts whatever there is then room for.
  void progress();

 private:
  void greet();
  void check_reached(int rank) const;

  std::chrono::milliseconds between_probes_;
  std::chrono::steady_clock::time_point next_probe_;
  std::optional<Device> device_;
  std::shared_ptr<const ibv_mr> arena_;
  std::deque<Peer> peers_;
};

}  // namespace meshwright::verbs
