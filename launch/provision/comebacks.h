#pragma once

#include "launch/provision/daemons.h"

namespace meshwright {

// Keeps trying the nodes that a job has lost, and reserves their devices again once they answer. It never waits.
class Comebacks {
 public:
  // `place` is the node's in the job's first list, and `node` its new id.
  using OnBack = std::function<void(int place, int node)>;

  // `period` is in seconds.
  Comebacks(EventLoop& loop, Daemons& daemons, NodeConnections& connections, double period, OnBack on_back);

  // The node must have the same build and kinds of GPU as before.
  void expect(int place, const wire::ReserveT& request, const wire::WelcomeT& before);

 private:
  struct Absent {
    wire::ReserveT request;
    wire::WelcomeT before;
    int64_t ticks_left = 0;  // Until the next try.
    Endpoint endpoint;
    OwnedChannel channel;
    bool is_granted = false;
  };

  void tick();
  void knock(int place, const NodeAccess& access);
  void hear(int place, const Message& message);

  EventLoop& loop_;
  Daemons& daemons_;
  NodeConnections& connections_;
  int64_t period_ticks_;
  OnBack on_back_;
  std::map<int, std::shared_ptr<Absent>> absent_;  // By place.
  std::map<int, int> losses_;
  Subscription ticks_;
};

}  // namespace meshwright
