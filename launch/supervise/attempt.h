#pragma once

#include <deque>
#include <set>

#include "client/dispatch/roster.h"
#include "ir/math_mode.h"
#include "launch/provision/calibration.h"
#include "launch/provision/node_connections.h"

namespace meshwright {

// One set of workers as they meet, and as they measure the cluster.
class Attempt {
 public:
  struct Cluster {
    std::string identity;  // All that measurements depend on, but for the script's settings.
    Hardware counts;       // And the memory that is free.
    bool loopback = false;
    bool has_gpus = false;
    std::optional<Hardware> given;  // The user's figures, with these counts.
  };
  // The seconds are those spent on measuring.
  using OnHardware = std::function<void(const Hardware&, double seconds)>;

  Attempt(NodeConnections& connections, Roster roster, Cluster cluster, OnHardware on_hardware)
      : connections_(connections),
        roster_(std::move(roster)),
        cluster_(std::move(cluster)),
        on_hardware_(std::move(on_hardware)) {}

  const Roster& roster() const { return roster_; }
  // None if the figures rest on no timing, or are an earlier attempt's.
  const std::optional<Calibration>& calibration() const { return calibration_; }
  // Ignores the kinds that are none of its business.
  void receive(int node, Message message);
  // Those whose workers have not yet joined the others.
  std::vector<Endpoint> unready_nodes() const;

 private:
  void finish_fence();
  void find_hardware();
  void tell_hardware(const Hardware& hardware);
  void measure();
  void take_measurement(int node, int rank, const wire::MeasuredT& measured);

  NodeConnections& connections_;
  Roster roster_;
  Cluster cluster_;
  OnHardware on_hardware_;
  std::map<int, std::deque<Blob>> fences_;
  std::set<int> ready_;
  std::optional<MathMode> math_;  // The script's, once the lead has asked for the hardware.
  std::optional<Calibration> calibration_;
  std::optional<std::chrono::steady_clock::time_point> measuring_since_;
};

// How many of the roster's ranks share this node's machine.
int64_t ranks_beside(const NodeConnections& connections, const Roster& roster, int node);

}  // namespace meshwright
