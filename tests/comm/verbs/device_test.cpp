// What only RDMA has, beside the conformance suite. It runs as root in the guest of guest.py, on the links made there.
// Ranks join on threads, and then one thread polls for all of them, so each test decides who acts when.
#include <gmock/gmock.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <filesystem>
#include <fstream>
#include <random>

#include "comm/transports/verbs/memlock.h"
#include "comm/transports/verbs/settings.h"
#include "comm/transports/verbs/survey.h"
#include "tests/comm/thread_ranks.h"

namespace {
std::atomic<int> registrations;
}  // namespace

// The linker sends the transport's calls here. Which of the two it makes depends on the compiler.
extern "C" ibv_mr* __real_ibv_reg_mr(ibv_pd*, void*, size_t, int);
extern "C" ibv_mr* __wrap_ibv_reg_mr(ibv_pd* domain, void* start, size_t size, int access) {
  ++registrations;
  return __real_ibv_reg_mr(domain, start, size, access);
}
extern "C" ibv_mr* __real_ibv_reg_mr_iova2(ibv_pd*, void*, size_t, uint64_t, unsigned);
extern "C" ibv_mr* __wrap_ibv_reg_mr_iova2(ibv_pd* domain, void* start, size_t size, uint64_t iova, unsigned access) {
  ++registrations;
  return __real_ibv_reg_mr_iova2(domain, start, size, iova, access);
}

namespace meshwright::verbs {
namespace {

using testing::AllOf;
using testing::ExitedWithCode;
using testing::HasSubstr;
using testing::ThrowsMessage;
using Bytes = std::vector<std::byte>;
using Ranks = std::vector<std::unique_ptr<Transport>>;
using Exchanges = std::vector<std::unique_ptr<Exchange>>;

constexpr size_t kSmall = 100;
constexpr size_t kLarge = 20'000;
// A peer is lost after about a second.
constexpr Settings kImpatient{.ack_timeout = 15, .between_probes = std::chrono::milliseconds(50)};

// One rank for each interface. By default they lie at the two ends of a cable, whose MTUs differ.
Ranks join_ranks(const Settings& settings = {}, const std::vector<std::string>& interfaces = {"wide", "narrow"}) {
  return on_threads(static_cast<int>(interfaces.size()), [&](Rendezvous& rendezvous) {
    return join_with(rendezvous, interfaces[rendezvous.rank()], settings);
  });
}

Bytes noise(size_t size) {
  static std::minstd_rand random;
  Bytes bytes(size);
  for (std::byte& byte : bytes) byte = static_cast<std::byte>(random() >> 8);
  return bytes;
}

void finish(const Exchanges& exchanges) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(60);
  for (bool finished = false; !finished; std::this_thread::yield()) {
    require(std::chrono::steady_clock::now() < deadline, "the exchanges hang");
    finished = true;
    for (const auto& exchange : exchanges) finished = exchange->poll() && finished;
  }
}

template <class... Each>
void finish_all(Each... exchange) {
  Exchanges exchanges;
  (exchanges.push_back(std::move(exchange)), ...);
  finish(exchanges);
}

void carry(const Ranks& ranks, std::span<const std::byte> from, std::span<std::byte> to, int lane = 0) {
  finish_all(ranks[0]->begin(lane, {{1, from}}, {}), ranks[1]->begin(lane, {}, {{0, to}}));
  EXPECT_TRUE(std::ranges::equal(from, to)) << from.size() << " bytes";
}

void carry_noise(const Ranks& ranks, size_t size, int lane = 0) {
  Bytes to(size);
  carry(ranks, noise(size), to, lane);
}

// The sum over all devices.
int64_t device_counter(const char* name) {
  int64_t sum = 0;
  for (const auto& device : std::filesystem::directory_iterator("/sys/class/infiniband")) {
    int64_t count = 0;
    EXPECT_TRUE(std::ifstream(device.path() / "ports/1/hw_counters" / name) >> count);
    sum += count;
  }
  return sum;
}

TEST(RdmaDevice, AnInterfaceSelectsItsOwnPortAndIpv4Gid) {
  for (const auto& [interface, text, mtu] :
       {std::tuple("wide", "rxe0 port 1 (RoCE v2 over IPv4, GID 1: ::ffff:192.0.2.1)", 4096),
        {"narrow", "rxe1 port 1 (RoCE v2 over IPv4, GID 1: ::ffff:192.0.2.2)", 1024},
        {"lo", "rxe0 port 1 (RoCE v2 over IPv4, GID 1: ::ffff:192.0.2.1)", 4096}}) {
    const std::vector<Outlet> outlets = outlets_of(survey_ports(interface));
    const Outlet outlet = best_outlet(outlets, common_fabric(std::array{reach_of(outlets)}));
    EXPECT_EQ(describe(outlet), text);
    EXPECT_EQ(outlet.address.mtu, mtu);
  }
}

TEST(RdmaDevice, APortThatIsCutOffIsNamedWhenJoining) {
  auto join = [] { join_ranks(kImpatient, {"island", "wide"}); };
  EXPECT_THAT(join, ThrowsMessage<Error>(HasSubstr("it cannot reach rank 1 from rxe2 port 1")));
}

TEST(RdmaDevice, MessagesOnEitherSideOfEachLimitArriveWhole) {
  const Ranks ranks = join_ranks({.largest_request = 1000});
  for (const size_t size : {0, 1, 951, 952, 953, 999, 1000, 1001, 2000, 300'001}) carry_noise(ranks, size);
  const Ranks usual = join_ranks();
  for (const size_t size : {4047, 4048, 4049, (2 << 20) + 1}) carry_noise(usual, size);
}

TEST(RdmaDevice, AMessageAboveThePortsOwnLimitArrivesWhole) {
  const size_t limit = survey_ports("").front().largest_message;
  ASSERT_LE(limit, size_t{8} << 20) << "this port's limit is too large to test";
  carry_noise(join_ranks({.largest_request = SIZE_MAX}, {"wide", "wide"}), limit + 1);
}

TEST(RdmaDevice, ManyMessagesInManyLanesNeverFindTheReceiverUnready) {
  const int64_t refusals = device_counter("send_rnr_err");
  for (const int credits : {1, 3, 255}) {
    const Ranks ranks = join_ranks({.letter_credits = credits, .bulk_credits = credits, .largest_request = 256});
    constexpr int kLanes = 6;
    constexpr int kEach = 60;
    std::vector<Bytes> from;
    std::vector<Bytes> to;
    Exchanges exchanges;
    for (int at = 0; at < 2 * kLanes * kEach; ++at) {
      from.push_back(noise(at % 3 == 0 ? 600 + at : 1 + at % 200));
      to.emplace_back(from.back().size());
    }
    // Each rank receives its lanes in the opposite order to that in which they were sent.
    for (const bool sending : {true, false}) {
      for (int turn = 0; turn < 2 * kLanes; ++turn) {
        const int batch = sending ? turn : 2 * kLanes - 1 - turn;
        const int sender = batch % 2;
        std::vector<Send> sends;
        std::vector<Receive> receives;
        for (int at = batch * kEach; at < (batch + 1) * kEach; ++at) {
          if (sending) sends.push_back({1 - sender, from[at]});
          if (!sending) receives.push_back({sender, to[at]});
        }
        exchanges.push_back(ranks[sending ? sender : 1 - sender]->begin(batch / 2, sends, receives));
      }
    }
    finish(exchanges);
    EXPECT_TRUE(from == to) << credits << " credits";
  }
  EXPECT_EQ(device_counter("send_rnr_err"), refusals);
}

TEST(RdmaDevice, ALaneThatNobodyReadsHoldsUpNoOther) {
  const Ranks ranks = join_ranks({.letter_credits = 2, .bulk_credits = 2, .most_ahead = 4});
  const Bytes small = noise(kSmall);
  const Bytes large = noise(kLarge);
  const auto unread = ranks[0]->begin(1, std::vector<Send>(5, {1, small}), {});
  const auto unoffered = ranks[0]->begin(2, std::vector<Send>(5, {1, large}), {});
  for (const size_t size : {kSmall, kLarge, kSmall}) carry_noise(ranks, size);
  EXPECT_FALSE(unread->poll()) << "more small messages than allowed went ahead";
  EXPECT_FALSE(unoffered->poll());
}

TEST(RdmaDevice, AShortMessageOvertakesALongOneInAnotherLane) {
  const Ranks ranks = join_ranks({.bulk_credits = 2, .largest_request = 1000});
  const Bytes from = noise(1 << 20);
  Bytes to(from.size());
  const auto sending = ranks[0]->begin(1, {{1, from}}, {});
  const auto receiving = ranks[1]->begin(1, {}, {{0, to}});
  carry_noise(ranks, 3000);
  EXPECT_FALSE(receiving->poll());
}

TEST(RdmaDevice, ARankCanSendToItself) {
  const Ranks ranks = join_ranks({}, {""});
  const std::array from = {noise(kSmall), noise(kLarge)};
  std::array to = {Bytes(kSmall), Bytes(kLarge)};
  finish_all(ranks[0]->begin(0, {{0, from[0]}, {0, from[1]}}, {{0, to[0]}, {0, to[1]}}));
  EXPECT_TRUE(from == to);
  auto stray = [&] { ranks[0]->begin(0, {{1, from[0]}}, {}); };
  EXPECT_THAT(stray, ThrowsMessage<Error>(HasSubstr("there is no rank 1")));
}

TEST(RdmaDevice, TheArenaIsRegisteredAgainOnlyWhenItChanges) {
  const Ranks ranks = join_ranks();
  Bytes memory = noise(4 * kLarge);
  auto part = [&](size_t at) { return std::span(memory).subspan(at, kLarge); };
  auto registered_for = [&](size_t arena_bytes, size_t to) {
    registrations = 0;
    for (const auto& rank : ranks) rank->set_arena(std::span(memory).first(arena_bytes));
    carry(ranks, part(0), part(to));
    return registrations.load();
  };
  EXPECT_EQ(registered_for(3 * kLarge, kLarge), 2);
  EXPECT_EQ(registered_for(3 * kLarge, 2 * kLarge), 0);
  EXPECT_EQ(registered_for(3 * kLarge, 2 * kLarge + 1), 1) << "this one passes the arena's end";
  EXPECT_EQ(registered_for(4 * kLarge, 3 * kLarge), 2);
}

TEST(RdmaDevice, ReadOnlyPagesCanBeSent) {
  void* pages = mmap(nullptr, kLarge, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  Bytes to = noise(kLarge);
  carry(join_ranks(), {static_cast<std::byte*>(pages), kLarge}, to);
  munmap(pages, kLarge);
}

TEST(RdmaDevice, SizesThatDifferAreAnErrorAndOverwriteNothing) {
  for (const auto& [sent, expected] :
       {std::pair(kSmall + 1, kSmall), {kLarge + 1, kLarge}, {kSmall, kLarge}, {kLarge, kSmall}}) {
    const Ranks ranks = join_ranks();
    const Bytes from = noise(sent);
    Bytes to(expected);
    auto run = [&] { finish_all(ranks[0]->begin(0, {{1, from}}, {}), ranks[1]->begin(0, {}, {{0, to}})); };
    EXPECT_THAT(run, ThrowsMessage<Error>(HasSubstr(concat("a send of ", sent, " bytes met a receive of ", expected))));
    EXPECT_TRUE(to == Bytes(expected));
  }
}

// The peer's adapter has taken the offer before it goes, so that only a probe can show the loss.
TEST(RdmaDevice, ALostPeerEndsAWaitInWhichNothingIsInFlight) {
  for (const bool sends : {false, true}) {
    Ranks ranks = join_ranks(kImpatient);
    Bytes bytes(kLarge);
    auto waiting = sends ? ranks[0]->begin(1, {{1, bytes}}, {}) : ranks[0]->begin(1, {}, {{1, bytes}});
    carry_noise(ranks, kSmall);
    ranks[1].reset();
    auto wait = [&] { finish_all(std::move(waiting)); };
    EXPECT_THAT(wait, ThrowsMessage<Error>(HasSubstr("RDMA lost rank 1: transport retry counter exceeded")));
  }
}

TEST(RdmaDevice, APeerThatIsOnlyBusyOrHasDoneItsPartIsNotLost) {
  Ranks ranks = join_ranks(kImpatient, {"wide", "narrow", "narrow"});
  const Bytes from = noise(kSmall);
  std::array to = {Bytes(kSmall), Bytes(kSmall)};
  finish_all(ranks[2]->begin(0, {{0, from}}, {}));
  ranks[2].reset();
  auto waiting = ranks[0]->begin(0, {}, {{2, to[0]}, {1, to[1]}});
  const auto later = std::chrono::steady_clock::now() + std::chrono::milliseconds(2500);
  for (; std::chrono::steady_clock::now() < later; usleep(10'000)) ASSERT_FALSE(waiting->poll());
  finish_all(std::move(waiting), ranks[1]->begin(0, {{0, from}}, {}));
  EXPECT_TRUE(to[0] == from && to[1] == from);
}

TEST(RdmaDevice, NothingIsWrittenToAReceiveThatWasGivenUp) {
  const Ranks ranks = join_ranks(kImpatient);
  const Bytes from = noise(kLarge);
  Bytes to(kLarge);
  ranks[1]->set_arena(to);
  auto given_up = ranks[1]->begin(1, {}, {{0, to}});
  carry_noise(ranks, kLarge);
  given_up.reset();
  auto send = [&] { finish_all(ranks[0]->begin(1, {{1, from}}, {})); };
  EXPECT_THAT(send, ThrowsMessage<Error>(HasSubstr("RDMA lost rank 1")));
  EXPECT_TRUE(to == Bytes(kLarge));
}

// Closing a device makes the kernel free the rest, so that would hide a leak. But a queue stays mapped unless its own
// release has succeeded.
TEST(RdmaDevice, TeardownLeavesNoPinnedPageQueueOrDescriptor) {
  auto held = [] {
    std::ifstream maps("/proc/self/maps");
    int queues = 0;
    for (std::string line; std::getline(maps, line);) queues += line.find("uverbs") != std::string::npos ? 1 : 0;
    return std::tuple(pinned_bytes(), queues, std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {}));
  };
  const auto before = held();
  {
    Bytes arena(kLarge);
    Bytes outside(kLarge);
    std::unique_ptr<Exchange> unfinished;
    const Ranks ranks = join_ranks();
    ranks[0]->set_arena(arena);
    carry_noise(ranks, kLarge);
    unfinished = ranks[0]->begin(0, {{1, arena}}, {{1, outside}});
    EXPECT_GT(std::get<0>(held()), std::get<0>(before));
    EXPECT_GT(std::get<1>(held()), std::get<1>(before));
  }
  EXPECT_EQ(held(), before);
}

// Root has no limit, so this takes a process of its own that gives up root.
[[noreturn]] void use_arenas_as_nobody(rlimit kibibytes, const std::vector<size_t>& arenas) {
  constexpr uid_t kNobody = 65534;
  const rlimit limit{kibibytes.rlim_cur << 10, kibibytes.rlim_max << 10};
  if (setrlimit(RLIMIT_MEMLOCK, &limit) != 0 || setuid(kNobody) != 0) std::_Exit(2);
  try {
    Bytes memory(arenas.back());
    const Ranks ranks = join_ranks({}, {""});
    for (const size_t bytes : arenas) ranks[0]->set_arena(std::span(memory).first(bytes));
  } catch (const Error& error) {
    std::cerr << error.what();
    std::_Exit(1);
  }
  std::_Exit(0);
}

TEST(RdmaDeviceDeathTest, AMemlockLimitThatIsTooLowIsNamed) {
  EXPECT_EXIT(use_arenas_as_nobody({0, 0}, {1}), ExitedWithCode(1), "memlock limit of 0 KiB is too low");
  EXPECT_EXIT(use_arenas_as_nobody({64, 64}, {1}), ExitedWithCode(1), "memlock limit of 64 KiB .* message buffers");
  EXPECT_EXIT(use_arenas_as_nobody({1024, 1024}, {4 << 20}), ExitedWithCode(1),
              AllOf(testing::ContainsRegex("limit of 1024 KiB .* at least 4[0-9]{3} KiB .* tensors"),
                    HasSubstr("ulimit -l unlimited")));
}

TEST(RdmaDeviceDeathTest, AGrowingArenaHasTheWholeHardLimit) {
  EXPECT_EXIT(use_arenas_as_nobody({64, 4096}, {2 << 20, 3 << 20}), ExitedWithCode(0), "");
}

}  // namespace
}  // namespace meshwright::verbs
