#pragma once

#include "comm/control/message.h"

namespace meshwright {

// Whether this node's workers could use RDMA now. The workers choose the port.
void describe_rdma(wire::WelcomeT& facts);

}  // namespace meshwright
