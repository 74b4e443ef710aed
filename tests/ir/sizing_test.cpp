#include "ir/sizing.h"

#include <gtest/gtest.h>

#include <random>

namespace meshwright {
namespace {

using Form = SizeFit::Form;

TEST(Sizing, FormulasFromThreeSamplesHoldAtAnySizes) {
  using Law = int64_t (*)(int64_t, int64_t);
  const std::vector<Law> laws = {
      [](int64_t a, int64_t) { return 64 * a; },  [](int64_t a, int64_t) { return a + 1; },
      [](int64_t a, int64_t b) { return a * b; }, [](int64_t a, int64_t b) { return 8 * (a + 1) * (a + 1) * b; },
      [](int64_t a, int64_t b) { return a + b; }, [](int64_t, int64_t b) { return 1000 - b; }};
  const Ints first = {101, 102, 103};
  const Ints second = {211, 213, 216};
  SizeFit fit;
  fit.add_size(first);
  fit.add_size(second);
  Sizing sizing;
  for (const Law law : laws) {
    Ints seen;
    std::ranges::transform(first, second, std::back_inserter(seen), law);
    sizing.uses.push_back({sizing.uses.size(), fit.explain(seen, Form::kAny).value_or(-1)});
  }
  sizing.formulas = fit.formulas;
  ASSERT_EQ(Sizing::parse(sizing.flatten()), sizing);

  std::mt19937 random(1);
  for (int round = 0; round < 100; ++round) {
    const Ints sizes = {static_cast<int64_t>(random() % 999), static_cast<int64_t>(random() % 999)};
    Ints got(laws.size());
    Numbers numbers;
    numbers.add(got);
    sizing.apply(sizes, numbers);
    for (size_t index = 0; index < laws.size(); ++index) EXPECT_EQ(got[index], laws[index](sizes[0], sizes[1]));
  }
}

TEST(Sizing, RoundingAndFormsThatAreNotAllowedHaveNoFormula) {
  SizeFit fit;
  fit.add_size({10, 11, 12});
  EXPECT_FALSE(fit.explain({5, 5, 6}, Form::kAny));
  EXPECT_FALSE(fit.explain({0, 1, 2}, Form::kProduct));
  EXPECT_FALSE(fit.explain({9, 8, 7}, Form::kGrowing));
  EXPECT_FALSE(fit.explain({INT64_MIN, INT64_MAX, 0}, Form::kAny));
}

TEST(Sizing, CoversOnlyItsRangeAndRefusesDamagedWords) {
  const Sizing sizing{{{.size = 0, .least = 2}, {.times = {0, 0, 0}, .most = 1000}}};
  EXPECT_TRUE(sizing.covers({10}));
  for (const int64_t size : {int64_t{1}, int64_t{11}, int64_t{1} << 40}) EXPECT_FALSE(sizing.covers({size}));
  Ints flat = sizing.flatten();
  EXPECT_THROW(Sizing::parse(std::span(flat).first(5)), Error);
  flat[3] = 1;  // The first formula would need the second.
  EXPECT_THROW(Sizing::parse(flat), Error);
}

}  // namespace
}  // namespace meshwright
