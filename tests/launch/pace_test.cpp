#include "launch/supervise/pace.h"

#include <gmock/gmock.h>

namespace meshwright {
namespace {

using testing::DoubleNear;
using testing::ElementsAre;
using testing::IsEmpty;

// The corrections after runs that take so long on the busier of two ranks, where 1 s of computing was forecast. Each
// run fills a window.
std::vector<double> corrections_after(const std::vector<double>& runs, double waiting_seconds = 0) {
  Rates rates;
  Pace pace(1e-3);
  wire::PlannedT planned;
  planned.predicted_work = rates.matmul_flops;
  pace.hear(Message(std::move(planned)), rates);
  std::vector<double> factors;
  for (const double seconds : runs) {
    wire::DoneT done;
    done.seconds = seconds + waiting_seconds;
    done.waiting_seconds = waiting_seconds + seconds / 2;
    pace.hear(Message(done, 1), rates);
    done.waiting_seconds = waiting_seconds;
    if (const std::optional<double> factor = pace.hear(Message(done, 0), rates))
      rates = scaled(rates, factors.emplace_back(*factor));
  }
  return factors;
}

TEST(Pace, ALastingErrorIsCorrectedOnceByItsLeastSize) {
  EXPECT_THAT(corrections_after({9, 3, 2, 2.5, 2, 2, 2, 2}), ElementsAre(DoubleNear(0.5, 1e-9)));
  EXPECT_THAT(corrections_after({0.2, 0.25, 0.25, 0.25, 0.25, 0.25, 0.25}), ElementsAre(DoubleNear(4, 1e-9)));
}

TEST(Pace, NothingElseIs) {
  EXPECT_THAT(corrections_after({9, 3, 3, 1, 3, 3, 1}), IsEmpty());
  EXPECT_THAT(corrections_after({1, 3, 3, 0.1, 0.1, 3, 3}), IsEmpty());
  EXPECT_THAT(corrections_after({1.4, 1.4, 1.4, 1.4, 1.4}), IsEmpty());
  EXPECT_THAT(corrections_after({1, 1, 1, 1, 1}, 5), IsEmpty());
  EXPECT_THAT(corrections_after({0.01, 0.01, 0.01, 0.01, 0.01}), IsEmpty());
}

}  // namespace
}  // namespace meshwright
