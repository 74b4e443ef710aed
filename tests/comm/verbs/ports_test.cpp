#include "comm/transports/verbs/ports.h"

#include <arpa/inet.h>
#include <gmock/gmock.h>

#include "base/error.h"

namespace meshwright::verbs {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::ThrowsMessage;

Gid gid_from(const char* text) {
  Gid gid{};
  EXPECT_EQ(inet_pton(AF_INET6, text, gid.data()), 1);
  return gid;
}

Port infiniband_port(const char* device, const char* gid = "fe80::2:c903:0:1") {
  return {.device = device, .gids = {{0, gid_from(gid), GidType::kInfiniBand}}, .lid = 7, .mtu = 4096};
}

// As a ConnectX lists them: each address under both versions, and the link-local one first.
Port roce_port(const char* device, std::vector<const char*> addresses, bool on_interface = false) {
  Port port{.device = device, .mtu = 1024};
  addresses.insert(addresses.begin(), "fe80::1");
  for (const char* address : addresses) {
    for (const GidType type : {GidType::kRoce1, GidType::kRoce2}) {
      port.gids.push_back({static_cast<int>(port.gids.size()), gid_from(address), type, on_interface});
    }
  }
  return port;
}

// The device and the GID's index that the first of these nodes chooses.
std::string choice_among(const std::vector<std::vector<Port>>& nodes) {
  std::vector<Reach> reaches;
  for (const std::vector<Port>& ports : nodes) reaches.push_back(reach_of(outlets_of(ports)));
  const Outlet outlet = best_outlet(outlets_of(nodes[0]), common_fabric(reaches));
  return concat(outlet.device, ":", outlet.gid_index);
}

TEST(RdmaPorts, Version2AndARoutableIpv4AddressComeFirst) {
  EXPECT_EQ(choice_among({{roce_port("a", {"::ffff:169.254.0.1", "2001:db8::1", "::ffff:10.0.0.1"})}}), "a:7");
  EXPECT_EQ(choice_among({{roce_port("a", {"::ffff:169.254.0.1", "2001:db8::1"})}}), "a:5");
  EXPECT_EQ(choice_among({{roce_port("a", {"::ffff:169.254.0.1"})}}), "a:3");
  EXPECT_EQ(choice_among({{roce_port("a", {})}}), "a:1");
}

TEST(RdmaPorts, InfiniBandComesBeforeRoceUnlessTheInterfaceSaysOtherwise) {
  EXPECT_EQ(choice_among({{roce_port("a", {"::ffff:10.0.0.1"}), infiniband_port("b")}}), "b:0");
  EXPECT_EQ(choice_among({{roce_port("a", {"::ffff:10.0.0.1"}, /*on_interface=*/true), infiniband_port("b")}}), "a:3");
}

TEST(RdmaPorts, TheInterfacePicksAmongTheVlansOfOnePort) {
  Port port = roce_port("a", {"::ffff:10.0.0.1", "::ffff:10.0.1.1"});
  port.gids[4].on_interface = port.gids[5].on_interface = true;
  EXPECT_EQ(choice_among({{port}}), "a:5");
}

TEST(RdmaPorts, TheFastestActivePortWinsAndTheNameSettlesATie) {
  std::vector<Port> ports = {infiniband_port("d"), infiniband_port("c"), infiniband_port("b"), infiniband_port("a")};
  ports[0].speed = ports[1].speed = ports[2].speed = 2;
  ports[2].trouble = "b port 1 is not active";
  EXPECT_EQ(choice_among({ports}), "c:0");
}

TEST(RdmaPorts, NodesSettleOnWhatTheyAllHave) {
  const Port both_families = roce_port("a", {"::ffff:10.0.0.1", "2001:db8::1"});
  Port old = roce_port("a", {});
  old.gids.pop_back();
  EXPECT_EQ(choice_among({{both_families, infiniband_port("b")}, {both_families}}), "a:3");
  EXPECT_EQ(choice_among({{both_families}, {roce_port("a", {"2001:db8::2"})}}), "a:5");
  EXPECT_EQ(choice_among({{both_families}, {old}}), "a:0");
  EXPECT_EQ(choice_among({{roce_port("a", {}, /*on_interface=*/true), infiniband_port("b")}, {infiniband_port("b")}}),
            "b:0");
}

TEST(RdmaPorts, NodesWithNothingInCommonAreNamed) {
  auto choose = [] { choice_among({{infiniband_port("a")}, {infiniband_port("a")}, {roce_port("a", {})}}); };
  EXPECT_THAT(choose, ThrowsMessage<Error>(AllOf(HasSubstr("rank 0 has InfiniBand;"), HasSubstr("rank 2 has RoCE"))));
}

TEST(RdmaPorts, ANodeWithoutAUsablePortSaysWhatIsWrongWithEach) {
  EXPECT_THAT([] { outlets_of({}); }, ThrowsMessage<Error>(HasSubstr("finds no device")));
  Port down = infiniband_port("a");
  down.trouble = "a port 1 is not active";
  auto list = [&] { outlets_of({down, infiniband_port("b", "::")}); };
  EXPECT_THAT(list, ThrowsMessage<Error>(HasSubstr("it lacks RDMA: a port 1 is not active; b port 1 has no GID")));
}

TEST(RdmaPorts, APathHasTheLesserMtuAndGoesByLidOnlyWithinASubnet) {
  auto address_of = [](const Port& port) { return outlets_of({port}).back().address; };
  const Address own = address_of(infiniband_port("a"));
  Address near = address_of(infiniband_port("a", "fe80::2:c903:0:2"));
  near.mtu = 2048;
  EXPECT_EQ(near.lid, 7);
  EXPECT_EQ(path_between(own, near).mtu, 2048);
  EXPECT_EQ(path_between(near, own).mtu, 2048);
  EXPECT_FALSE(path_between(own, near).global);
  near.needs_global_route = true;
  EXPECT_TRUE(path_between(own, near).global);
  EXPECT_TRUE(path_between(near, own).global);
  EXPECT_TRUE(path_between(own, address_of(infiniband_port("a", "fec0:0:0:1:2:c903:0:2"))).global);
  const Address roce = address_of(roce_port("a", {}));
  EXPECT_TRUE(path_between(roce, roce).global);
}

}  // namespace
}  // namespace meshwright::verbs
