#pragma once

#include "comm/collectives/verbs/handles.h"
#include "comm/collectives/verbs/ports.h"

namespace meshwright::verbs {

// Describes every port of this machine, usable or not. `interface` is the job's, and may be empty.
std::vector<Port> survey_ports(const std::string& interface);
Handle<ibv_context> open_device(const std::string& name);

}  // namespace meshwright::verbs
