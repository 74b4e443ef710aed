#pragma once

#include "launch/provision/node_connections.h"

namespace meshwright {

// By the node that connects, and the node that it connects to.
using Links = std::map<std::pair<int, int>, wire::LinkStateT>;

// Has each node reach every other on the interface for tensors, which is empty for `auto`. To be `timed`, each takes
// one peer at a time.
Links survey_links(NodeConnections& connections, const std::string& interface, bool timed,
                   const NodeConnections::Abandon& abandon = {});

// Nodes without which all the others can reach each other: one at a time, that with the most broken links, and the
// later on a tie.
std::vector<int> nodes_to_shed(Links links);

}  // namespace meshwright
