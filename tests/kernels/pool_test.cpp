#include "kernels/common/pool.h"

#include <random>

#include "tests/support.h"

namespace meshwright {
namespace {

constexpr size_t kMiB = size_t{1} << 20;

TEST(Pool, FreedNeighboursServeALargerBlock) {
  Pool pool(reserve_host_memory(64 * kMiB));
  const std::vector<void*> blocks = {pool.allocate(2 * kMiB), pool.allocate(2 * kMiB), pool.allocate(2 * kMiB)};
  for (const int index : {0, 2, 1}) pool.release(blocks[index]);
  EXPECT_EQ(pool.allocate(6 * kMiB), blocks[0]);
  EXPECT_EQ(pool.usage().reserved, 6 * kMiB);
  EXPECT_EQ(pool.usage().peak, 6 * kMiB);
}

TEST(Pool, LiveBlocksAreAlignedAndNeverOverlap) {
  Pool pool(reserve_host_memory(64 * kMiB));
  std::mt19937 random(1);
  std::vector<std::span<char>> blocks(50);
  for (int turn = 0; turn < 5000; ++turn) {
    const auto slot = static_cast<char>(random() % blocks.size());
    ASSERT_EQ(std::ranges::count(blocks[slot], slot), std::ssize(blocks[slot]));
    pool.release(blocks[slot].data());
    const size_t size = 1 + random() % 5000;
    blocks[slot] = {static_cast<char*>(pool.allocate(size)), size};
    ASSERT_EQ(reinterpret_cast<uintptr_t>(blocks[slot].data()) % Pool::kAlignment, 0);
    std::ranges::fill(blocks[slot], slot);
  }
  for (const std::span<char> block : blocks) pool.release(block.data());
  EXPECT_EQ(pool.usage().live, 0);
}

TEST(Pool, RunningOutIsAnErrorThatGivesTheSizes) {
  Pool pool(reserve_host_memory(8 * kMiB));
  pool.allocate(4 * kMiB);
  EXPECT_THAT([&] { pool.allocate(6 * kMiB); }, fails_with("a tensor needs 6 MiB, with 4 MiB in use"));
}

TEST(Pool, ForgettingThePeakGivesBackTheUnusedEnd) {
  Pool pool(reserve_host_memory(size_t{64} << 20));
  pool.allocate(100);
  pool.release(pool.allocate(size_t{32} << 20));
  pool.set_peak(0);
  pool.trim();
  EXPECT_EQ(pool.usage().peak, pool.usage().live);
  EXPECT_EQ(pool.usage().reserved, size_t{2} << 20);
  static_cast<char*>(pool.allocate(size_t{8} << 20))[size_t{7} << 20] = 1;
}

TEST(Pool, TheLimitIsNeverPassed) {
  Pool pool(reserve_host_memory(64 * kMiB));
  pool.set_limit(5 * kMiB);
  pool.allocate(4 * kMiB);
  EXPECT_THROW(pool.allocate(kMiB + 1), OutOfMemory);
  pool.allocate(kMiB);
  EXPECT_EQ(pool.usage().peak, 5 * kMiB);
}

TEST(Pool, WhatIsSplitFromAnArenaSlidesOutOfTheNextOnesWay) {
  Pool pool(reserve_host_memory(64 * kMiB));
  char* const fixed = static_cast<char*>(pool.allocate(2 * kMiB));
  char* const arena = static_cast<char*>(pool.allocate(12 * kMiB));
  std::vector<char*> parts = {arena + 3 * kMiB, arena + 9 * kMiB};
  pool.split(arena, std::vector<meshwright::Run>{{3 * kMiB, kMiB}, {9 * kMiB, kMiB}});
  EXPECT_EQ(pool.usage().live, 4 * kMiB);
  std::fill_n(parts[0], kMiB, 'a');
  std::fill_n(parts[1], kMiB, 'b');

  pool.make_room(10 * kMiB, [&](const void* block) -> std::function<void(void*)> {
    const auto part = std::ranges::find(parts, block);
    if (part == parts.end()) return nullptr;
    return [part](void* address) { *part = static_cast<char*>(address); };
  });
  pool.allocate(10 * kMiB);
  EXPECT_EQ(pool.usage().reserved, 14 * kMiB);
  EXPECT_EQ(parts[0], fixed + 2 * kMiB);
  EXPECT_EQ(std::count(parts[0], parts[0] + kMiB, 'a') + std::count(parts[1], parts[1] + kMiB, 'b'), 2 * kMiB);
}

}  // namespace
}  // namespace meshwright
