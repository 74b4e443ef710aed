#include "client/recovery/snapshot.h"
#include "launch/provision/links.h"
#include "launch/supervise/lineup.h"
#include "launch/supervise/slow_nodes.h"
#include "launch/supervise/stall_watch.h"
#include "tests/support.h"

namespace meshwright {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

Roster roster_of(const std::vector<int>& ids, int devices_per_node) {
  Roster roster{0, 0, {}, ids, devices_per_node};
  for (const int id : ids) roster.nodes.push_back({concat("n", id)});
  return roster;
}

Snapshot snapshot_of(const Layout& layout) {
  return {0, roster_of({0, 1, 2}, 2), {{7, {{DType::kFloat32, {12}}, {{{3, 2}}, layout}}}}};
}

int64_t copied_bytes(const Snapshot& snapshot) {
  int64_t bytes = 0;
  for (const auto& entry : snapshot.orders()) bytes += entry.second.replicated_bytes;
  return bytes;
}

TEST(Snapshot, EachNodeWritesAPieceOnceAndCopiesOnlyWhatNoOtherHas) {
  const Sbp split = Sbp::split(0, 1, 12);
  const Snapshot everywhere = snapshot_of({Sbp::broadcast(), Sbp::broadcast()});
  EXPECT_EQ(std::pair(everywhere.bytes(), copied_bytes(everywhere)), std::pair(int64_t{3} * 48, int64_t{0}));
  const Snapshot by_node = snapshot_of({split, Sbp::broadcast()});
  EXPECT_EQ(std::pair(by_node.bytes(), copied_bytes(by_node)), std::pair(int64_t{48}, int64_t{48}));
  const Roster& same = by_node.roster();
  EXPECT_EQ(by_node.restore_on(2, same).sources.at(0)->name, by_node.restore_on(3, same).sources.at(0)->name);
  EXPECT_EQ(by_node.restore_on(2, same).sources.at(0)->node, "");
  EXPECT_EQ(by_node.restore_on(2, roster_of({0, 3, 2}, 2)).sources.at(0)->node, "n2:7300");
}

TEST(Snapshot, SurvivesAnyOneNodeAndNamesTheTwoThatItCannot) {
  const Snapshot snapshot = snapshot_of({Sbp::split(0, 1, 12), Sbp::partial()});
  auto restore_on = [&](const std::vector<int>& left) {
    const Roster roster = roster_of(left, 2);
    const Stored stored = snapshot.stored(7);
    FillOrders orders(roster);
    orders.add(7, {stored.type, spread_over(roster.ranks(), stored)}, stored);
    return orders.by_node().at(0).values.at(0)->parts.size();
  };
  // The first of two nodes needs two of the three pieces, of each of two terms.
  for (const std::vector<int>& left : {std::vector{0, 1}, {0, 2}, {1, 2}}) EXPECT_EQ(restore_on(left), 4);
  EXPECT_THAT([&] { restore_on({2}); }, fails_with("lay only on n0:7300 and n1:7300"));
}

TEST(Lineup, ASpareTakesThePlaceOfALostNodeBeforeThatOfASlowOne) {
  EXPECT_THAT(choose_lineup({}, {0, 1, 2}, {}, 2), ElementsAre(0, 1));
  EXPECT_THAT(choose_lineup({0, 1}, {1, 2}, {}, 2), ElementsAre(2, 1));
  EXPECT_THAT(choose_lineup({0, 1}, {0, 1, 2}, {0}, 2), ElementsAre(2, 1));
  EXPECT_THAT(choose_lineup({0, 1}, {0, 2}, {0}, 2), ElementsAre(0, 2));
  EXPECT_THAT(choose_lineup({2, 1}, {0, 1}, {0}, 2), ElementsAre(0, 1));
  EXPECT_THAT(choose_lineup({0, 1, 2}, {0, 2}, {}, 3), ElementsAre(0, 2));
  EXPECT_THAT(choose_lineup({0, 2}, {0, 2, 3}, {}, 3), ElementsAre(0, 2, 3));
}

TEST(SlowNodes, OnlyANodeThatStaysSlowForTheSameWorkIsNamed) {
  auto find = [](double seconds, int64_t flops, int slow_steps) {
    SlowNodes watch(roster_of({4, 5, 6}, 1), 10);
    for (int64_t step = 1; step <= 50; ++step) {
      for (const int rank : {2, 1, 0}) {
        wire::DoneT done;
        done.ends_step = true;
        done.seconds = 2;
        done.waiting_seconds = 2 - (rank == 1 && step <= slow_steps ? seconds : 1);
        done.flops = step * (rank == 1 ? flops : 100);
        if (const auto finding = watch.hear(rank, done)) return finding->node;
      }
    }
    return -1;
  };
  EXPECT_EQ(find(2, 100, 50), 5);
  EXPECT_EQ(find(2, 100, 9), -1);
  EXPECT_EQ(find(2, 200, 50), -1);
  EXPECT_EQ(find(1, 10, 50), -1);
}

TEST(Links, TheNodeWithMostBrokenLinksIsShedAndTheLeadIsKeptOnATie) {
  auto broken = [](std::initializer_list<std::pair<int, int>> pairs) {
    Links links;
    for (const auto& pair : pairs) links[pair].problem = "down";
    return nodes_to_shed(links);
  };
  EXPECT_THAT(broken({}), IsEmpty());
  EXPECT_THAT(broken({{0, 1}, {1, 0}, {0, 2}, {2, 0}}), ElementsAre(0));
  EXPECT_THAT(broken({{0, 1}}), ElementsAre(1));
}

TEST(StallWatch, OnlyWorkThatNoRankGetsOnWithIsAStall) {
  auto watch_for = [](wire::Doing first, wire::Doing second, int64_t pace) {
    StallWatch watch;
    std::optional<StallWatch::Stall> stall;
    for (int64_t tick = 0; tick < 20 && !stall; ++tick) {
      wire::PulseT pulse;
      for (const int rank : {0, 1}) {
        wire::RankStateT& state = *pulse.ranks.emplace_back(std::make_unique<wire::RankStateT>());
        state.rank = rank;
        state.doing = rank == 0 ? first : second;
        state.progress = rank * pace * tick;
      }
      watch.hear(pulse);
      stall = watch.check(1, roster_of({0, 1}, 1));
    }
    return stall.value_or(StallWatch::Stall()).text;
  };
  using enum wire::Doing;
  EXPECT_EQ(watch_for(Idle, Idle, 0), "");
  EXPECT_EQ(watch_for(Waiting, Computing, 1), "");
  EXPECT_THAT(watch_for(Waiting, Computing, 0), HasSubstr("rank 1 on n1:7300 has not arrived"));
  EXPECT_THAT(watch_for(Waiting, Waiting, 0), HasSubstr("all of them wait"));
}

}  // namespace
}  // namespace meshwright
