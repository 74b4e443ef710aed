#pragma once

#include "configs/job_config.h"
#include "launch/provision/node_connections.h"

namespace meshwright {

// Waits in each node's queue until the job holds its devices there, or until `abandon`. Every launcher takes the
// daemons in the same order, so no two jobs can each hold what the other waits for.
// Returns what it has asked of each.
std::vector<wire::ReserveT> reserve_devices(NodeConnections& connections, const JobConfig& config, const Secret& key,
                                            const std::string& title, const std::string& owner,
                                            const NodeConnections::Abandon& abandon);

}  // namespace meshwright
