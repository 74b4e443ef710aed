#pragma once

#include "comm/control/endpoint.h"
#include "comm/control/message.h"

namespace meshwright {

// The nodes that have a job's workers, as wire::Roster explains. The first is the lead, which plans.
struct Roster {
  int attempt = -1;
  int generation = -1;
  std::vector<Endpoint> nodes;
  std::vector<int> ids;
  int devices_per_node = 1;

  int ranks() const { return static_cast<int>(nodes.size()) * devices_per_node; }
  size_t node_of(int rank) const { return rank / devices_per_node; }
  std::optional<size_t> find(int id) const;
  // "rank 3 on b:7300", or the node alone if the rank is negative.
  std::string name(size_t node, int rank = -1) const;
};

wire::RosterT to_wire(const Roster& roster);
Roster from_wire(const wire::RosterT& flat);

}  // namespace meshwright
