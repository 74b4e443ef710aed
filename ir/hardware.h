#pragma once

namespace meshwright {

struct Link {
  double latency_seconds = 0;
  double bytes_per_second = 0;
};

// What the cost model knows of a cluster. The defaults are round figures for one CPU core.
struct Hardware {
  int ranks = 1;
  double flops_per_second = 80e9;
  double memory_bytes_per_second = 12e9;
  double seconds_per_op = 2e-6;
  Link between_ranks = kSharedMemory;  // The slowest link in the mesh.
  Link from_script = {0, 0.6e9};

  static constexpr Link kSharedMemory = {10e-6, 4e9};
  static constexpr Link kLoopback = {30e-6, 1.5e9};
  static constexpr Link kNetwork = {50e-6, 1.25e9};
};

}  // namespace meshwright
