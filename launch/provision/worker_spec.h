#pragma once

#include "comm/transports/table.h"
#include "configs/job_config.h"

namespace meshwright {

// A node as its daemon describes it.
struct Host {
  std::string name;  // "node b:7300"
  wire::WelcomeT facts;
};

// The workers that a job gets, and what joins them.
struct WorkerSpec {
  int devices_per_node = 1;
  const TransportInfo* transport = &default_transport("cpu");
  std::vector<std::vector<int>> gpus;  // By node and worker. Empty for CPU workers.
  wire::GpuT gpu;                      // They are all like this one.
  int64_t free_bytes = INT64_MAX;      // For each worker's tensors.
  std::vector<std::string> notices;

  bool has_gpus() const { return !gpus.empty(); }
};

// Settles the keys that are `auto`. Throws, naming the node, if one lacks what another key asks for.
WorkerSpec choose_worker_spec(const JobConfig& config, const std::vector<Host>& hosts);

}  // namespace meshwright
