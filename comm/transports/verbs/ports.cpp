#include "comm/transports/verbs/ports.h"

#include <arpa/inet.h>

#include <algorithm>
#include <bit>
#include <set>
#include <tuple>

#include "base/error.h"

namespace meshwright::verbs {
namespace {

constexpr std::array kFabricNames = {"InfiniBand",
                                     "RoCE v2 over IPv4",
                                     "RoCE v2 over IPv6",
                                     "RoCE v2 over link-local IPv4",
                                     "RoCE v2 over link-local IPv6",
                                     "RoCE v1"};
constexpr size_t kSubnetBytes = 8;

Fabric fabric_of(const GidEntry& entry) {
  if (entry.type == GidType::kInfiniBand) return Fabric::kInfiniBand;
  if (entry.type == GidType::kRoce1) return Fabric::kRoce1;
  constexpr std::array<uint8_t, 12> kIpv4Prefix = {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff};
  const Gid& gid = entry.gid;
  if (std::equal(kIpv4Prefix.begin(), kIpv4Prefix.end(), gid.begin())) {
    const bool local = gid[12] == 127 || (gid[12] == 169 && gid[13] == 254);
    return local ? Fabric::kRoce2LocalIpv4 : Fabric::kRoce2Ipv4;
  }
  const bool local = gid[0] == 0xfe && (gid[1] & 0xc0) == 0x80;
  return local ? Fabric::kRoce2LocalIpv6 : Fabric::kRoce2Ipv6;
}

std::string name_fabrics(uint32_t bits) {
  std::vector<const char*> names;
  for (; bits != 0; bits &= bits - 1) names.push_back(kFabricNames.at(std::countr_zero(bits)));
  return join(names, " and ");
}

}  // namespace

std::vector<Outlet> outlets_of(const std::vector<Port>& ports) {
  require(!ports.empty(),
          "it lacks RDMA: libibverbs finds no device. If there is an adapter, load the kernel module ib_uverbs and "
          "install its driver (ibverbs-providers).");
  std::vector<Outlet> outlets;
  std::vector<std::string> troubles;
  for (const Port& port : ports) {
    troubles.push_back(port.trouble.empty() ? concat(port.device, " port ", port.number, " has no GID") : port.trouble);
    if (!port.trouble.empty()) continue;
    for (const GidEntry& entry : port.gids) {
      if (entry.gid == Gid{}) continue;
      const Address address{entry.gid, fabric_of(entry), port.needs_global_route,
                            port.lid,  port.mtu,         port.largest_message};
      outlets.push_back({port.device, port.number, entry.index, entry.on_interface, port.speed, address});
    }
  }
  require(!outlets.empty(), "it lacks RDMA: ", join(troubles, "; "));
  return outlets;
}

Reach reach_of(const std::vector<Outlet>& outlets) {
  Reach reach;
  for (const Outlet& outlet : outlets) {
    const uint32_t bit = 1U << static_cast<int>(outlet.address.fabric);
    reach.all |= bit;
    if (outlet.on_interface) reach.preferred |= bit;
  }
  if (reach.preferred == 0) reach.preferred = reach.all;
  return reach;
}

Fabric common_fabric(std::span<const Reach> ranks) {
  Reach common{~0U, ~0U};
  std::set<uint32_t> seen;
  std::vector<std::string> examples;
  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    const auto [all, preferred] = ranks[rank];
    common = {common.all & all, common.preferred & preferred};
    if (seen.insert(all).second) examples.push_back(concat("rank ", rank, " has ", name_fabrics(all)));
  }
  require(common.all != 0, "the nodes have no kind of RDMA in common: ", join(examples, "; "),
          ". Set cluster.transport to mpi.");
  return static_cast<Fabric>(std::countr_zero(common.preferred != 0 ? common.preferred : common.all));
}

Outlet best_outlet(std::vector<Outlet> outlets, Fabric fabric) {
  std::erase_if(outlets, [&](const Outlet& outlet) { return outlet.address.fabric != fabric; });
  // The name settles a tie, so that like nodes choose alike in whatever order they list their devices.
  return *std::ranges::min_element(outlets, {}, [](const Outlet& outlet) {
    return std::tuple(!outlet.on_interface, -outlet.speed, outlet.device, outlet.port, outlet.gid_index);
  });
}

Path path_between(const Address& one, const Address& other) {
  const bool same_subnet = std::equal(one.gid.begin(), one.gid.begin() + kSubnetBytes, other.gid.begin());
  const bool by_lid =
      one.fabric == Fabric::kInfiniBand && same_subnet && !one.needs_global_route && !other.needs_global_route;
  return {!by_lid, std::min(one.mtu, other.mtu)};
}

std::string describe(const Outlet& outlet) {
  std::array<char, INET6_ADDRSTRLEN> text{};
  inet_ntop(AF_INET6, outlet.address.gid.data(), text.data(), text.size());
  return concat(outlet.device, " port ", outlet.port, " (", kFabricNames.at(static_cast<size_t>(outlet.address.fabric)),
                ", GID ", outlet.gid_index, ": ", text.data(), ")");
}

}  // namespace meshwright::verbs
