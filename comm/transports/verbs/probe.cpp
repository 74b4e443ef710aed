// Whether this node's workers could use RDMA now. The workers choose the port.
#include <sys/resource.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <set>

#include "base/error.h"
#include "base/process.h"
#include "base/shared_library.h"
#include "comm/collectives/transport_info.h"

namespace meshwright {
namespace {

namespace fs = std::filesystem;

constexpr const char* kVerbsModule = "meshwright-verbs.so";

std::string line_of(const fs::path& file) {
  std::string line;
  std::getline(std::ifstream(file), line);
  return line;
}

fs::directory_iterator entries_of(const fs::path& folder) {
  std::error_code missing;
  return {folder, missing};
}

// The link layer of an active port, and InfiniBand if there is a choice.
std::string find_link() {
  require(MESHWRIGHT_HAS_VERBS != 0, "Meshwright was built there without libibverbs-dev");
  std::set<std::string> links;
  std::vector<std::string> troubles;
  for (const fs::path& node : entries_of("/sys/class/infiniband_verbs")) {
    const std::string name = line_of(node / "ibdev");
    const fs::path device = "/sys/class/infiniband" / fs::path(name);
    const fs::path file = "/dev/infiniband" / node.filename();
    if (name.empty()) continue;
    if (!line_of(device / "node_type").ends_with(": CA")) {
      troubles.push_back(name + " is neither InfiniBand nor RoCE");
    } else if (access(file.c_str(), R_OK | W_OK) != 0) {
      troubles.push_back(concat("it may not open ", file.string()));
    } else {
      for (const fs::path& port : entries_of(device / "ports")) {
        if (line_of(port / "state").ends_with(": ACTIVE")) links.insert(line_of(port / "link_layer"));
        troubles.push_back(concat(name, " port ", port.filename().string(), " is not active"));
      }
    }
  }
  require(!links.empty(), troubles.empty() ? "it has no verbs device" : join(troubles, "; "));
  try {
    const SharedLibrary verbs(sibling_program(kVerbsModule));
  } catch (const Error& error) {
    fail(error.what(), ". Install rdma-core, whose package on Debian and Ubuntu is ibverbs-providers");
  }
  return *links.rbegin();
}

int64_t lockable_bytes() {
  constexpr int kMayLock = 14;  // CAP_IPC_LOCK
  uint64_t capabilities = 0;
  std::ifstream status("/proc/self/status");
  for (std::string word; status >> word;) {
    if (word == "CapEff:") status >> std::hex >> capabilities;
  }
  rlimit limit{};
  getrlimit(RLIMIT_MEMLOCK, &limit);
  return (capabilities >> kMayLock & 1) != 0 ? INT64_MAX
                                             : static_cast<int64_t>(std::min<rlim_t>(limit.rlim_max, INT64_MAX));
}

}  // namespace

TransportInfo verbs_transport() {
  auto probe = [](wire::TransportStateT& state) {
    state.lockable_bytes = lockable_bytes();
    state.fabric = find_link();
  };
  return {.name = "rdma", .title = "RDMA", .backend = "cpu", .module = kVerbsModule, .probe = probe};
}

}  // namespace meshwright
