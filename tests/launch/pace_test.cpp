#include "launch/supervise/pace.h"

#include <gmock/gmock.h>

namespace meshwright {
namespace {

using testing::DoubleNear;
using testing::ElementsAre;
using testing::FieldsAre;
using testing::IsEmpty;

// The corrections after runs that compute so long on the busier of two ranks, where 1 s of computing and so many
// seconds on the network were forecast. Each run fills a window.
std::vector<Correction> corrections_after(const std::vector<double>& runs, double waiting_seconds = 0,
                                          double on_network = 0) {
  Hardware hardware;
  Pace pace(1e-3);
  wire::PlannedT planned;
  planned.predicted_work = hardware.per_second.matmul_flops;
  planned.predicted_traffic = on_network * hardware.between_nodes.bytes_per_second;
  planned.depends_on_network = true;
  pace.hear(Message(std::move(planned)), hardware);
  std::vector<Correction> corrections;
  for (const double seconds : runs) {
    wire::DoneT done;
    done.seconds = seconds + waiting_seconds;
    done.waiting_seconds = waiting_seconds + seconds / 2;
    pace.hear(Message(done, 1), hardware);
    done.waiting_seconds = waiting_seconds;
    if (const std::optional<Correction> correction = pace.hear(Message(done, 0), hardware))
      corrections.emplace_back(*correction).apply(hardware);
  }
  return corrections;
}

auto of_devices(double factor) { return FieldsAre(DoubleNear(factor, 1e-9), nullptr); }
auto of_network(double factor) { return FieldsAre(DoubleNear(factor, 1e-9), &Hardware::between_nodes); }

TEST(Pace, ALastingErrorIsCorrectedOnceByItsLeastSize) {
  EXPECT_THAT(corrections_after({9, 3, 2, 2.5, 2, 2, 2, 2}), ElementsAre(of_devices(0.5)));
  EXPECT_THAT(corrections_after({0.2, 0.25, 0.25, 0.25, 0.25, 0.25, 0.25}), ElementsAre(of_devices(4)));
}

TEST(Pace, ALinkIsCorrectedByTheWaitingOfTheBusiestRank) {
  const std::vector<double> as_forecast(8, 1);
  EXPECT_THAT(corrections_after(as_forecast, 2, 0.2), ElementsAre(of_network(0.1)));
  EXPECT_THAT(corrections_after(as_forecast, 0.5, 2), ElementsAre(of_network(4)));
  EXPECT_THAT(corrections_after(as_forecast, 0, 2), ElementsAre(of_network(16)));
  EXPECT_THAT(corrections_after(std::vector<double>(8, 2), 2, 0.2), ElementsAre(of_devices(0.5), of_network(0.1)));
}

TEST(Pace, NothingElseIs) {
  EXPECT_THAT(corrections_after({9, 3, 3, 1, 3, 3, 1}), IsEmpty());
  EXPECT_THAT(corrections_after({1, 3, 3, 0.1, 0.1, 3, 3}), IsEmpty());
  EXPECT_THAT(corrections_after({1.4, 1.4, 1.4, 1.4, 1.4}), IsEmpty());
  EXPECT_THAT(corrections_after({1, 1, 1, 1, 1}, 5), IsEmpty());
  EXPECT_THAT(corrections_after({1, 1, 1, 1, 1}, 0.2, 0.01), IsEmpty());
  EXPECT_THAT(corrections_after({1, 1, 1, 1, 1}, 7, 5), IsEmpty());
  EXPECT_THAT(corrections_after({0.01, 0.01, 0.01, 0.01, 0.01}), IsEmpty());
}

}  // namespace
}  // namespace meshwright
