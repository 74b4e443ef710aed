#pragma once

#include <cstdint>
#include <string>

// What this process may use of the machine, within its cgroup's limits.
namespace meshwright {

int usable_cores();
int64_t free_memory_bytes();
// Equal for the daemons that share cores and memory.
std::string machine_id();
std::string host_name();
// This host's name and its processor's model, which together stand for its speed.
std::string processor_name();
// The network interface that has `address`, or else an empty string.
std::string interface_with(const std::string& address);
bool has_interface(const std::string& name);
// Its IPv4 address. Throws if it has none.
std::string address_of_interface(const std::string& name);
// The address from which this machine would reach `peer`. It sends nothing.
std::string address_towards(const std::string& peer);

}  // namespace meshwright
