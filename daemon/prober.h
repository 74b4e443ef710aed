#pragma once

#include <list>

#include "comm/control/channel.h"

namespace meshwright {

// Tests the network between daemons, on the interface and the kind of port that their workers would use.
class Prober {
 public:
  explicit Prober(EventLoop& loop) : loop_(loop) {}

  // Echoes, on a free port, to those who have the key.
  Endpoint listen(const std::string& address, const Secret& key);
  // `done` is called within seconds, unless the prober has gone.
  void probe(const wire::ProbeT& order, std::function<void(wire::ProbedT)> done);

 private:
  struct Round;

  EventLoop& loop_;
  std::list<OwnedChannel> visitors_;
  std::optional<Listener> listener_;
  std::shared_ptr<Round> round_;
};

}  // namespace meshwright
