#pragma once

#include "comm/control/message.h"
#include "ir/hardware.h"

namespace meshwright {

// What a daemon knows of a back end, without loading its libraries.
struct BackendInfo {
  const char* name;  // As cluster.device has it.
  const char* worker_program;
  // Adds what this node has of it now, or why it has none.
  void (*probe)(wire::WelcomeT& facts);
  // What plans for it may count on.
  Capabilities (*capabilities)(bool tuned);
};

BackendInfo cpu_backend();
BackendInfo cuda_backend();

}  // namespace meshwright
