#pragma once

#include "base/descriptor.h"
#include "base/process.h"
#include "launch/supervise/launch.h"

namespace meshwright {

// This process's variables, with the job's own and all that the shim needs to use the job.
struct ScriptEnvironment {
  ScriptEnvironment(const LaunchRequest& request, const Ticket& ticket, int devices_per_node);

  Descriptor module_pins;  // A file without a name, as a variable holds only 128 KiB.
  Environment variables = current_environment();
};

}  // namespace meshwright
