#pragma once

#include "comm/control/process.h"
#include "launch/launch.h"

namespace meshwright {

// This process's variables, with the job's own and all that the shim needs to use the job.
Environment script_environment(const LaunchRequest& request, const Ticket& ticket, int devices_per_node);

}  // namespace meshwright
