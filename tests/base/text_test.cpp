#include "base/text.h"

#include "comm/control/metrics.h"
#include "tests/support.h"

namespace meshwright {
namespace {

TEST(Printable, SpellsOutControlsAndStrayBytesAndKeepsTheRest) {
  EXPECT_EQ(printable("größe \x1b[2J\n\x7f"), "größe \\x1b[2J\\x0a\\x7f");
  EXPECT_EQ(printable("\xc2\x9b|\xff|\xe2\x82"), "\\xc2\\x9b|\\xff|\\xe2\\x82");
  EXPECT_EQ(printable_lines("a\r\nb"), "a\\x0d\nb");
}

TEST(Printable, AMetricsLabelIsValidUtf8) {
  Metrics metrics;
  metrics.add("jobs", "", 1, {{"title", "caf\xe9"}});
  EXPECT_THAT(metrics.text(), testing::HasSubstr(R"(title="caf\\xe9")"));
}

}  // namespace
}  // namespace meshwright
