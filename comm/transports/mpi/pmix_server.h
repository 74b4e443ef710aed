#pragma once

#include <filesystem>
#include <functional>
#include <string>

#include "base/process.h"
#include "base/state_folder.h"
#include "ir/wire.h"

namespace meshwright {

constexpr const char* kMpiModule = "meshwright-mpi.so";

// Why this node's workers cannot use MPI. Empty if they can.
std::string lack_of_mpi();

// Stands in for mpirun: tells this node's workers who they are, and lets them swap addresses with the other nodes'.
// The PMIx library allows one server in a process.
class PmixServer {
 public:
  using Release = std::function<void(const Bytes& all_parts)>;
  // Must gather every node's part and call `release` with them, concatenated. It is called on PMIx's own thread.
  using OnFence = std::function<void(const std::string& job, Bytes part, Release release)>;

  explicit PmixServer(OnFence on_fence);
  PmixServer(const PmixServer&) = delete;
  PmixServer& operator=(const PmixServer&) = delete;
  ~PmixServer();

  // Holds the files of PMIx and MPI, and is removed with the server.
  const std::filesystem::path& folder() const { return folder_.path(); }

 private:
  StateFolder folder_;
};

// One job's ranks, known to the server for as long as this lives.
class PmixWorld {
 public:
  struct Shape {
    int node = 0;
    int nodes = 1;
    int ranks_per_node = 1;
    bool loopback = false;
  };

  PmixWorld(const PmixServer& server, std::string job, const Shape& shape);
  PmixWorld(const PmixWorld&) = delete;
  PmixWorld& operator=(const PmixWorld&) = delete;
  ~PmixWorld();

  // Admits a worker, and adds the variables by which its MPI library finds the server.
  void admit(int rank, Environment& environment) const;

 private:
  std::string job_;
  std::filesystem::path folder_;
};

}  // namespace meshwright
