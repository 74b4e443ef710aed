#pragma once

#include <istream>

#include "configs/job_config.h"

namespace meshwright {

// Sets the hosts from lines of `HOST [slots=N]`, as mpirun and DeepSpeed read them, and from their slots the devices of
// each node, unless `keeps_devices`. Throws an Error that starts with `name` and the line.
void read_hostfile(JobConfig& config, std::istream& text, const std::string& name, bool keeps_devices);

}  // namespace meshwright
