#pragma once

#include <cstdint>
#include <string>

#include "configs/settings.h"

namespace meshwright {

// The environment variable in which the launcher hands a ticket to the script.
constexpr const char* kTicketVariable = "MESHWRIGHT_TICKET";

// Under `meshwright plan`, a script asks for access to this before it gets any placeholder. That seals its Overlay.
constexpr const char* kSealingPath = "/proc/meshwright/placeholders";

// What a script needs to use a running job. It holds no key: the launcher gives that to its own user's processes alone.
struct Ticket {
  std::string link;          // Where the launcher listens.
  int ranks = 1;             // At the start.
  int64_t memory_bytes = 0;  // The limit for each rank.
  // Of each worker's GPU. No name stands for CPU workers.
  std::string gpu_name;
  int capability = 0;  // 9.0 is 90.
  int multiprocessors = 0;
  bool shares_inputs = false;  // The workers can read the script's shared memory, and gain by it.
  Settings settings;

  std::string text() const;
  static Ticket parse(const std::string& text);
};

}  // namespace meshwright
