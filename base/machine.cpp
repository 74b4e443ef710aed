#include "base/machine.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <sched.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <filesystem>
#include <fstream>
#include <memory>
#include <vector>

#include "base/descriptor.h"
#include "base/error.h"

namespace meshwright {
namespace {

// This process's cgroup and its ancestors, in the unified hierarchy.
std::vector<std::filesystem::path> cgroups() {
  std::vector<std::filesystem::path> folders = {"/sys/fs/cgroup"};
  std::ifstream membership("/proc/self/cgroup");
  for (std::string line; std::getline(membership, line);) {
    if (!line.starts_with("0::/")) continue;
    for (const auto& name : std::filesystem::path(line.substr(4))) folders.push_back(folders.back() / name);
  }
  return folders;
}

std::string address_text(const sockaddr* address, socklen_t size) {
  std::array<char, NI_MAXHOST> text{};
  getnameinfo(address, size, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
  return text.data();
}

// Those of IPv4 come first.
std::vector<std::pair<std::string, std::string>> interface_addresses() {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) return {};
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, freeifaddrs);
  std::vector<std::pair<std::string, std::string>> all;
  for (const auto& [family, size] : {std::pair(AF_INET, sizeof(sockaddr_in)), {AF_INET6, sizeof(sockaddr_in6)}}) {
    for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
      if (entry->ifa_addr != nullptr && entry->ifa_addr->sa_family == family)
        all.emplace_back(entry->ifa_name, address_text(entry->ifa_addr, size));
    }
  }
  return all;
}

}  // namespace

int usable_cores() {
  cpu_set_t allowed;
  int64_t cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : get_nprocs();
  for (const auto& folder : cgroups()) {
    int64_t quota = 0;
    int64_t period = 0;
    if (std::ifstream(folder / "cpu.max") >> quota >> period) cores = std::min(cores, quota / period);
  }
  return static_cast<int>(std::max<int64_t>(cores, 1));
}

int64_t free_memory_bytes() {
  int64_t bytes = get_avphys_pages() * getpagesize();
  std::ifstream memory("/proc/meminfo");
  for (std::string word; memory >> word;) {
    if (word == "MemAvailable:" && memory >> bytes) bytes *= 1024;
  }
  for (const auto& folder : cgroups()) {
    int64_t limit = 0;
    if (std::ifstream(folder / "memory.max") >> limit) bytes = std::min(bytes, limit);
  }
  return bytes;
}

std::string machine_id() {
  std::string id;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> id;
  return id;
}

std::string host_name() {
  std::array<char, HOST_NAME_MAX + 1> host{};
  gethostname(host.data(), HOST_NAME_MAX);
  return host.data();
}

std::string processor_name() {
  std::ifstream info("/proc/cpuinfo");
  std::string line;
  while (std::getline(info, line) && !line.starts_with("model name") && !line.starts_with("CPU part")) continue;
  return host_name() + line.substr(std::min(line.find(':'), line.size()));
}

bool has_interface(const std::string& name) { return if_nametoindex(name.c_str()) != 0; }

std::string interface_with(const std::string& address) {
  for (const auto& [name, own] : interface_addresses()) {
    if (own == address) return name;
  }
  return {};
}

std::string address_of_interface(const std::string& name) {
  for (const auto& [own, address] : interface_addresses()) {
    if (own == name) return address;
  }
  fail("its network interface ", name, has_interface(name) ? " has no address" : " does not exist");
}

std::string address_towards(const std::string& peer) {
  addrinfo* found = nullptr;
  require(getaddrinfo(peer.c_str(), "9", nullptr, &found) == 0, "the name '", peer, "' is unknown");
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, freeaddrinfo);
  const Descriptor unbound(socket(found->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  sockaddr_storage storage{};
  auto* own = reinterpret_cast<sockaddr*>(&storage);
  socklen_t size = sizeof storage;
  require(connect(unbound.get(), found->ai_addr, found->ai_addrlen) == 0 && getsockname(unbound.get(), own, &size) == 0,
          "there is no route to ", peer);
  return address_text(own, size);
}

}  // namespace meshwright
