#pragma once

#include "base/process.h"
#include "comm/control/message.h"

namespace meshwright {

// How a job's workers on one node reach the others.
struct WorkerNetwork {
  int nodes = 1;
  std::string interface;
  bool user_chose_interface = false;
  Environment job_variables;  // They are in the workers' environment already.
};

// What the launcher and a daemon know of a transport, without loading its libraries. Each folder in comm/transports has
// a function that gives it.
struct TransportInfo {
  const char* name;     // As cluster.transport has it.
  const char* title;    // For messages.
  const char* backend;  // The one whose workers it joins.
  // The library beside the programs that has its `meshwright_join`. Null if it is part of a worker.
  const char* module = nullptr;
  // Otherwise a job takes it by itself only between machines, and only if all of them have it.
  bool is_default = false;
  bool has_collectives = false;  // Of its own, which plans then leave room for.
  bool needs_pmix = false;
  // Fills in what this node has of it now. It throws with what the node lacks.
  void (*probe)(wire::TransportStateT& state) = nullptr;
  void (*prepare_workers)(Environment& environment, const WorkerNetwork& network) = nullptr;
};

}  // namespace meshwright
