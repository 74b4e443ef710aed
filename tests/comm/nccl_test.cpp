#include <gmock/gmock.h>

#include "comm/transports/nccl/communicators.h"
#include "comm/transports/nccl/nccl_queues.h"
#include "tests/comm/conformance/suite.h"
#include "tests/comm/doubles/nccl_double.h"
#include "tests/comm/doubles/thread_streams.h"
#include "tests/comm/thread_ranks.h"
#include "tests/support.h"

namespace meshwright {
namespace {

using testing::Contains;
using testing::HasSubstr;
using testing::IsEmpty;

// Its compute stream lags behind it as a GPU's does, and so memory is freed only behind that stream's work.
class DoubledMember final : public Member {
 public:
  explicit DoubledMember(Rendezvous& rendezvous) : queues_(open_nccl_queues(streams_, rendezvous)) {}

  Queues& queues() override { return *queues_; }
  std::shared_ptr<std::byte> upload(const Bytes& bytes) override {
    const auto memory = std::make_shared<Bytes>(bytes.size());
    streams_.compute().add([=] { std::ranges::copy(bytes, memory->data()); });
    return {memory->data(), [this, memory](std::byte*) { streams_.compute().add([memory] {}); }};
  }
  Bytes download(const std::byte* start, size_t size) override {
    streams_.compute().finish();
    queues_->check();
    return {start, start + size};
  }

 private:
  ThreadStreams streams_{/*queued_compute=*/true};
  std::unique_ptr<Queues> queues_;
};

TEST(Nccl, PassesTheConformanceSuiteWithinItsDocumentedRules) {
  for (const int ranks : {1, 4}) {
    const std::vector<std::string> logs = on_threads(ranks, [](Rendezvous& rendezvous) {
      std::ostringstream log;
      DoubledMember member(rendezvous);
      run_conformance(member, rendezvous, log);
      return log.str();
    });
    EXPECT_THAT(logs[0], HasSubstr("passed: a lost peer"));
    EXPECT_THAT(take_nccl_violations(), IsEmpty());
  }
}

// Two ranks with two communicators. `calls` gets the rank, and a way to issue an all-reduce of so many floats.
template <class Calls>
std::vector<std::string> violations_of(Calls calls) {
  const std::array ids = {Communicators().make_id(), Communicators().make_id()};
  on_threads(2, [&](Rendezvous& rendezvous) {
    std::array<float, 4> numbers{};
    ThreadStream stream(true);
    Communicators own;
    const std::array joined = {own.join(ids[0], 2, rendezvous.rank(), {}), own.join(ids[1], 2, rendezvous.rank(), {})};
    auto sum = [&](int which, size_t count, size_t shift = 0) {
      own.issue(joined.at(which), [&](const NcclLibrary& nccl) {
        own.expect(nccl.all_reduce(numbers.data(), &numbers.at(shift), count, ncclFloat32, ncclSum, joined.at(which),
                                   static_cast<cudaStream_t>(stream.handle())));
      });
      stream.finish();
      own.check();
    };
    sum(0, 1);
    sum(1, 1);
    EXPECT_THAT([&] { calls(rendezvous.rank(), sum); }, fails_with("NCCL failed"));
    return true;
  });
  return take_nccl_violations();
}

TEST(Nccl, ABrokenRuleIsCaughtByTheDoubleAndEndsAllRanks) {
  EXPECT_THAT(violations_of([](int rank, auto sum) { sum(0, 1 + rank); }), Contains(HasSubstr("differ in their kind")));
  EXPECT_THAT(violations_of([](int rank, auto sum) { sum(rank, 1); }), Contains(HasSubstr("different orders")));
  EXPECT_THAT(violations_of([](int rank, auto sum) { sum(0, 2, rank); }), Contains(HasSubstr("overlap")));
}

}  // namespace
}  // namespace meshwright
