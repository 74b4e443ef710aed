#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "comm/control/endpoint.h"

namespace meshwright {

// The environment variable in which the launcher hands a ticket to the script.
constexpr const char* kTicketVariable = "MESHWRIGHT_TICKET";

// What a script needs to use a running job. It names the secret's file, and never holds the secret.
struct Ticket {
  // Under `meshwright plan` nothing runs, and the script ends once its plan has been printed.
  enum class Purpose : uint8_t { kRun, kPrintSummary, kPrintDetails };

  std::string job;
  std::string secret_file;
  std::vector<Endpoint> nodes;  // The first is the lead, which plans.
  int devices_per_node = 1;
  int64_t memory_bytes = 0;             // The limit for each rank.
  int64_t saved_activation_bytes = -1;  // For each rank, or -1 for `auto`.
  Purpose purpose = Purpose::kRun;
  int64_t cached_ops = 0;
  // Of each worker's GPU. No name stands for CPU workers.
  std::string gpu_name;
  int capability = 0;  // 9.0 is 90.
  int multiprocessors = 0;
  bool shares_inputs = false;  // The workers can read the script's shared memory, and gain by it.

  int ranks() const { return static_cast<int>(nodes.size()) * devices_per_node; }
  size_t node_of(int rank) const { return rank / devices_per_node; }
  // "rank 3 on b:7300", or the node alone if the rank is negative.
  std::string name(size_t node, int rank = -1) const;

  std::string text() const;
  static Ticket parse(const std::string& text);
};

}  // namespace meshwright
