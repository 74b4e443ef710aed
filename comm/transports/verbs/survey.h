#pragma once

#include "comm/transports/verbs/handles.h"
#include "comm/transports/verbs/ports.h"

namespace meshwright::verbs {

// Describes every port of this machine, usable or not. `interface` is the job's, and may be empty.
std::vector<Port> survey_ports(const std::string& interface);
Handle<ibv_context> open_device(const std::string& name);

}  // namespace meshwright::verbs
