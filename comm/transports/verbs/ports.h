// Chooses the port and the GID by which each rank reaches the others. It works on descriptions, and calls no verbs.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace meshwright::verbs {

using Gid = std::array<uint8_t, 16>;

enum class GidType : uint8_t { kInfiniBand, kRoce1, kRoce2 };

struct GidEntry {
  int index = 0;
  Gid gid{};
  GidType type = GidType::kInfiniBand;
  bool on_interface = false;  // It belongs to the network interface that the job names.
};

struct Port {
  std::string device;
  int number = 1;
  std::string trouble;  // Why it cannot be used, as a sentence. Empty if it can.
  std::vector<GidEntry> gids;
  uint16_t lid = 0;
  bool needs_global_route = false;
  int mtu = 0;  // The active one, in bytes.
  uint32_t largest_message = 0;
  int speed = 0;  // Only for comparing.
};

// Both ends of a connection must be on the same one. The best comes first.
enum class Fabric : uint8_t { kInfiniBand, kRoce2Ipv4, kRoce2Ipv6, kRoce2LocalIpv4, kRoce2LocalIpv6, kRoce1 };

// What other ranks are told of an outlet.
struct Address {
  Gid gid{};
  Fabric fabric = Fabric::kInfiniBand;
  bool needs_global_route = false;
  uint16_t lid = 0;
  int mtu = 0;
  uint32_t largest_message = 0;
};

// One GID of a usable port.
struct Outlet {
  std::string device;
  int port = 1;
  int gid_index = 0;
  bool on_interface = false;
  int speed = 0;
  Address address;
};

// The fabrics that one rank is on, a bit for each.
struct Reach {
  uint32_t all = 0;
  uint32_t preferred = 0;  // Those of the job's interface, or all if that has none.
};

struct Path {
  bool global = false;  // Packets are routed by GID.
  int mtu = 0;
};

// Throws with what this node lacks if there are none.
std::vector<Outlet> outlets_of(const std::vector<Port>& ports);
Reach reach_of(const std::vector<Outlet>& outlets);
// The best that all ranks are on. Throws if there is none.
Fabric common_fabric(std::span<const Reach> ranks);
// There must be one on that fabric.
Outlet best_outlet(std::vector<Outlet> outlets, Fabric fabric);
// Both ends come to the same answer.
Path path_between(const Address& one, const Address& other);
// "mlx5_0 port 1 (RoCE v2 over IPv4, GID 3: ::ffff:10.0.0.7)"
std::string describe(const Outlet& outlet);

}  // namespace meshwright::verbs
