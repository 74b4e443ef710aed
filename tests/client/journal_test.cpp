#include "client/dispatch/journal.h"

#include <gmock/gmock.h>
#include <malloc.h>

#include <cstdlib>
#include <random>
#include <thread>

namespace meshwright {
namespace {

using ::testing::ElementsAre;

Blob noise(size_t size, int seed) {
  std::mt19937 random(seed);
  Bytes bytes(size);
  for (std::byte& byte : bytes) byte = static_cast<std::byte>(random());
  return Blob::of(std::move(bytes));
}

size_t upload_size(int run) { return std::array<size_t, 5>{0, 7, 3000, 16 << 10, 70'000}[run % 5]; }

class JournalTest : public ::testing::Test {
 protected:
  void append_runs(int first, int end) {
    for (int run = first; run < end; ++run) {
      journal.append(Journal::Ran{{.run = run,
                                   .program = program,
                                   .inputs = {run, run + 1},
                                   .uploads = {{1, {noise(upload_size(run), run)}}},
                                   .outputs = {run + 2},
                                   .scalars = {true, int64_t{run}, 0.5 * run},
                                   .math = {.deterministic = run % 2 == 0}},
                                  plan});
    }
  }

  void expect_runs(int first, int end) {
    int run = first;
    journal.for_each([&](const Journal::Entry& entry) {
      const auto& [order, its_plan] = std::get<Journal::Ran>(entry);
      EXPECT_EQ(std::tie(order.run, order.program, its_plan), std::tie(run, program, plan));
      EXPECT_THAT(order.inputs, ElementsAre(run, run + 1));
      EXPECT_THAT(order.outputs, ElementsAre(run + 2));
      EXPECT_EQ(order.scalars, (std::vector<Scalar>{true, int64_t{run}, 0.5 * run}));
      EXPECT_EQ(order.math.deterministic, run % 2 == 0);
      EXPECT_TRUE(std::ranges::equal(order.uploads.at(1).whole.bytes, noise(upload_size(run), run).bytes)) << run;
      ++run;
    });
    EXPECT_EQ(run, end);
  }

  std::shared_ptr<const Program> program = std::make_shared<Program>();
  std::shared_ptr<const KnownPlan> plan = std::make_shared<KnownPlan>();
  Journal journal;
};

TEST_F(JournalTest, GivesBackRunsWhereverTheyLie) {
  for (int end = 40; end <= 200; end += 40) {
    append_runs(end - 40, end);
    expect_runs(0, end);
  }
}

TEST_F(JournalTest, GivesBackTheOtherEntries) {
  const Holdings::Held count{{DType::kInt64, {1}}, {{{2}}, {Sbp::broadcast()}}};
  journal.append(Journal::Released{{3, 4}});
  journal.append(Journal::Forgot{{5}, {6, 7}});
  journal.append(Journal::Saw{8, count, {std::byte{9}}});
  std::vector<Journal::Entry> entries;
  journal.for_each([&](const Journal::Entry& entry) { entries.push_back(entry); });
  ASSERT_EQ(entries.size(), 3);
  EXPECT_THAT(std::get<Journal::Released>(entries[0]).handles, ElementsAre(3, 4));
  EXPECT_THAT(std::get<Journal::Forgot>(entries[1]).segments, ElementsAre(5));
  EXPECT_THAT(std::get<Journal::Forgot>(entries[1]).plans, ElementsAre(6, 7));
  const auto& saw = std::get<Journal::Saw>(entries[2]);
  EXPECT_EQ(saw.handle, 8);
  EXPECT_EQ(std::tie(saw.value.type, saw.value.placement), std::tie(count.type, count.placement));
  EXPECT_THAT(saw.bytes, ElementsAre(std::byte{9}));
}

TEST_F(JournalTest, DropsWhatCameBeforeTheLastMark) {
  append_runs(0, 10);
  journal.mark();
  append_runs(10, 20);
  journal.mark();  // The first snapshot has failed.
  append_runs(20, 30);
  expect_runs(0, 30);
  journal.drop_before_mark();
  expect_runs(20, 30);
  journal.mark();
  journal.drop_before_mark();
  EXPECT_EQ(journal.bytes(), 0);
  EXPECT_EQ(plan.use_count(), 1);
}

TEST_F(JournalTest, DoesNotGrowInMemory) {
  const auto before = static_cast<int64_t>(mallinfo2().uordblks);
  auto grown = [&] { return static_cast<int64_t>(mallinfo2().uordblks) - before; };
  for (int entry = 0; entry < 20'000; ++entry) journal.append(Journal::Released{std::vector<Handle>(100)});
  for (int wait = 0; wait < 6000 && grown() > 1 << 20; ++wait)
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  EXPECT_LT(grown(), 1 << 20);
  EXPECT_GT(journal.bytes(), 16'000'000);
}

TEST_F(JournalTest, KeepsWhatCannotBeWrittenAndSaysSoWhenThatIsMuch) {
  // In a process of its own, as it changes the environment.
  auto without_a_disk = [&] {
    setenv("TMPDIR", "/proc", 1);
    append_runs(0, 40);
    expect_runs(0, 40);
    const bool is_quiet = !journal.await_disk();
    for (int more = 0; more < 5000 && !journal.await_disk(); ++more) append_runs(4, 5);
    std::cerr << journal.await_disk().value_or("");
    _exit(is_quiet && !HasFailure() ? 0 : 1);
  };
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(without_a_disk(), ::testing::ExitedWithCode(0), "cannot be written to /proc .No such file");
}

TEST(Journal, ARetractionTakesOutARunAndAllAfterItAcrossAMark) {
  Journal journal;
  auto add = [&](int64_t run) { journal.append(Journal::Ran{{run, std::make_shared<Program>()}}); };
  auto runs = [&] {
    std::vector<int64_t> found;
    journal.for_each([&](const Journal::Entry& entry) { found.push_back(std::get<Journal::Ran>(entry).order.run); });
    return found;
  };
  for (const int64_t run : {0, 1, 2}) add(run);
  journal.mark();
  add(3);
  EXPECT_EQ(journal.retract(2).size(), 2);
  add(4);
  add(5);
  EXPECT_EQ(journal.retract(5).size(), 1);
  EXPECT_THAT(runs(), testing::ElementsAre(0, 1, 4));
  EXPECT_EQ(journal.retract(1).size(), 2);
  EXPECT_THAT(runs(), testing::ElementsAre(0));
}

}  // namespace
}  // namespace meshwright
