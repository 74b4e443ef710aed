#include "configs/hostfile.h"

#include "tests/support.h"

namespace meshwright {
namespace {

JobConfig from_hostfile(const std::string& text, bool keeps_devices = false) {
  JobConfig config;
  std::istringstream lines(text);
  read_hostfile(config, lines, "hosts", keeps_devices);
  return config;
}

TEST(Hostfile, ReadsTheFormsOfMpirunAndDeepSpeed) {
  const JobConfig config =
      from_hostfile("\xEF\xBB\xBF# rack 1\r\na slots=2 # lead\r\n\r\n\tme@b slots = 2 max_slots=8\nc\nc");
  EXPECT_THAT(config.hosts, testing::ElementsAre("a", "me@b", "c"));
  EXPECT_EQ(config.devices_per_node, 2);
  EXPECT_EQ(from_hostfile("a:7301\n[::1]").devices_per_node, std::nullopt);
  EXPECT_THAT(from_hostfile("a:443 slots=1").hosts, testing::ElementsAre("a:443"));
  EXPECT_EQ(from_hostfile("a # lead\rb\r").nodes, 2);
  EXPECT_EQ(from_hostfile("a slots=1\nb slots=2", true).nodes, 2);
}

TEST(Hostfile, AMistakeIsNamedWithItsLine) {
  EXPECT_THAT([] { from_hostfile("a\nb slots=0"); }, fails_with("hosts:2: slots is '0'"));
  EXPECT_THAT([] { from_hostfile("a gpus=2"); }, fails_with("hosts:1: 'gpus' follows the host"));
  EXPECT_THAT([] { from_hostfile("a;reboot"); }, fails_with("hosts:1: 'a;reboot' is not HOST"));
  EXPECT_THAT([] { from_hostfile("-Fconfig"); }, fails_with("is not HOST"));
  EXPECT_THAT([] { from_hostfile("# none\n"); }, fails_with("names no host"));
  EXPECT_THAT([] { from_hostfile("a slots=1\nb slots=2"); }, fails_with("a has 1 slots and b has 2"));
  EXPECT_THAT([] { from_hostfile("a\na\nb"); }, fails_with("a has 2 slots and b has 1"));
  EXPECT_THAT([] { from_hostfile("a\nb slots=4"); }, fails_with("b has 4 slots and a has 1"));
  EXPECT_THAT([] { from_hostfile("a:7300\nb:4"); }, fails_with("hosts:2: 'b:4' may be MPICH's count"));
  EXPECT_THAT(
      [] {
        from_hostfile(
            std::string("\xFF\xFE"
                        "a\0\n\0",
                        6));
      },
      fails_with("UTF-16"));
  EXPECT_THAT([] { from_hostfile(std::string(5000, 'a')); }, fails_with("longer than 4096"));
}

TEST(Durations, TakeUnitsAndRefuseTheRest) {
  auto timeout = [](const char* text) {
    JobConfig config;
    set_key(config, "recovery.timeout", text, "--set");
    return config.recovery.timeout;
  };
  EXPECT_THAT((std::vector{timeout("15s"), timeout("1500ms"), timeout("2 min"), timeout("1h"), timeout("3")}),
              testing::ElementsAre(15, 1.5, 120, 3600, 3));
  for (const char* bad : {"", "s", "-5s", "5 days", "1.2.3s", "auto"})
    EXPECT_THAT([&] { timeout(bad); }, fails_with("a duration like"));
  EXPECT_THAT([&] { timeout("0"); }, fails_with("from 1s to a week"));
}

}  // namespace
}  // namespace meshwright
