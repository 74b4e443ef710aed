#include "daemon/leases.h"

#include "tests/support.h"

namespace meshwright {
namespace {

std::string grants_of(Leases& leases) {
  std::vector<std::string> all;
  while (const auto next = leases.grant()) all.push_back(concat(next->first, ' ', join(next->second.names(), " ")));
  return join(all);
}

TEST(Leases, JobsShareANodeButNoDeviceAndNoneOvertakes) {
  Leases leases(4);
  for (const auto& [job, gpus] : {std::pair("a", 2), {"b", 0}, {"c", 1}, {"d", -1}, {"e", 1}}) leases.ask(job, gpus);
  EXPECT_EQ(grants_of(leases), "a cuda:0 cuda:1, b cpu, c cuda:2");
  leases.leave("a");
  leases.leave("c");
  EXPECT_EQ(grants_of(leases), "");
  leases.leave("b");
  EXPECT_EQ(grants_of(leases), "d cpu cuda:0 cuda:1 cuda:2 cuda:3");
  leases.leave("d");
  EXPECT_EQ(grants_of(leases), "e cuda:0");
}

TEST(Leases, AJobThatLeavesTheQueueLetsTheNextThrough) {
  Leases leases(2);
  for (const auto& [job, gpus] : {std::pair("a", 1), {"b", 9}, {"c", 1}}) leases.ask(job, gpus);
  EXPECT_EQ(grants_of(leases), "a cuda:0");
  EXPECT_THAT(leases.ahead_of("c"), testing::ElementsAre("a", "b"));
  leases.leave("b");
  EXPECT_EQ(grants_of(leases), "c cuda:1");
}

}  // namespace
}  // namespace meshwright
