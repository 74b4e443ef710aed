#include "kernels/cpu/direct.h"

#include <gtest/gtest.h>
#include <omp.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "ir/strides.h"
#include "kernels/common/philox.h"
#include "kernels/cpu/contraction.h"
#include "kernels/cpu/depthwise.h"
#include "kernels/cpu/few_rows.h"
#include "kernels/cpu/onednn.h"
#include "kernels/cpu/uniform.h"
#include "kernels/cpu/winograd.h"

namespace meshwright {
namespace {

// Its values are small whole numbers, so every sum is exact in any order.
class Dice {
 public:
  explicit Dice(int seed) : engine_(seed) {}

  int64_t between(int64_t low, int64_t high) { return std::uniform_int_distribution(low, high)(engine_); }
  bool coin() { return between(0, 1) == 1; }
  std::vector<float> values(int64_t count) {
    std::vector<float> made(count);
    for (float& value : made) value = static_cast<float>(between(-4, 4));
    return made;
  }
  // Row-major, with the second dimension innermost, or in any order.
  Array array(const Shape& shape) {
    Ints model(shape.size());
    std::iota(model.rbegin(), model.rend(), 1);
    const int64_t kind = between(0, 4);
    if (kind < 2) model[1] = 0;
    if (kind == 2) std::ranges::shuffle(model, engine_);
    return {shape, dense_strides(shape, model)};
  }

 private:
  std::mt19937 engine_;
};

TEST(FewRows, AreMultipliedForAnySizeAndWidthOfVector) {
  for (int seed = 0; seed < 100; ++seed) {
    Dice dice(seed);
    const int64_t rows = dice.between(1, FewRows::kMostRows);
    const int64_t columns = dice.between(1, seed % 10 == 0 ? 2000 : 20);
    const int64_t depth = dice.between(FewRows::kLeastDepth, 150);
    const int64_t stride = depth + dice.between(0, 3);
    const std::vector<float> x = dice.values(rows * stride);
    const std::vector<float> weight = dice.values(columns * stride);
    const std::vector<float> bias = dice.values(columns);
    const bool adds = dice.coin();
    std::vector<float> expected;
    for (int64_t at = 0; at < rows * columns; ++at) {
      const float* row = &x[at / columns * stride];
      expected.push_back(
          std::inner_product(row, row + depth, &weight[at % columns * stride], adds ? bias[at % columns] : 0));
    }
    for (const Lanes lanes : {Lanes::kFour, Lanes::kEight, Lanes::kSixteen}) {
      std::vector<float> result(expected.size(), NAN);
      multiply(
          {rows, columns, depth, x.data(), stride, weight.data(), stride, adds ? bias.data() : nullptr, result.data()},
          std::min(lanes, widest_lanes()));
      ASSERT_EQ(result, expected) << "seed " << seed;
    }
  }
}

TEST(Contraction, IsTheProductForAnySizeOrderWidthOfVectorAndNumberOfThreads) {
  const int usual_threads = omp_get_max_threads();
  for (int seed = 0; seed < 150; ++seed) {
    Dice dice(seed);
    // One side in turn is longer than any block.
    auto side = [&](int which) { return dice.between(1, seed % 3 == which ? 1500 : (dice.coin() ? 20 : 130)); };
    const int64_t rows = side(0);
    const int64_t columns = side(1);
    const int64_t depth = side(2);
    const std::array arrays = {dice.array({rows, depth}), dice.array({depth, columns}), dice.array({rows, columns})};
    const Ints& a = arrays[0].strides;
    const Ints& b = arrays[1].strides;
    const Ints& c = arrays[2].strides;
    const std::array given = {dice.values(rows * depth), dice.values(depth * columns), dice.values(rows * columns),
                              dice.values(columns)};
    const bool accumulates = dice.coin();
    const float* bias = !accumulates && dice.coin() ? given[3].data() : nullptr;

    std::vector<float> expected = given[2];
    for (int64_t at = 0; at < rows * columns; ++at) {
      const auto [row, column] = std::div(at, columns);
      float& sum = expected[row * c[0] + column * c[1]];
      if (!accumulates) sum = bias == nullptr ? 0 : bias[column];
      for (int64_t step = 0; step < depth; ++step)
        sum += given[0][row * a[0] + step * a[1]] * given[1][step * b[0] + column * b[1]];
    }
    omp_set_num_threads(seed % 5 == 0 ? 3 : 1);
    for (const Lanes lanes : {Lanes::kFour, Lanes::kEight, Lanes::kSixteen}) {
      std::vector<float> got = given[2];
      contract({{rows, a[0], c[0]},
                {columns, b[1], c[1]},
                {depth, a[1], b[0]},
                given[0].data(),
                given[1].data(),
                got.data(),
                bias,
                accumulates},
               lanes);
      ASSERT_TRUE(got == expected) << "seed " << seed << ", lanes " << static_cast<int>(lanes);
    }
  }
  omp_set_num_threads(usual_threads);
}

// The channels and filters are those of each group.
Convolution random_convolution(Dice& dice, int64_t dims, int64_t groups, int64_t channels, int64_t filters) {
  Convolution problem{.groups = groups};
  Shape x = {dice.between(1, 3), channels * problem.groups};
  Shape y = {x[0], filters * problem.groups};
  Shape weight = {y[1], channels};
  for (int64_t dim = 0; dim < dims; ++dim) {
    const int64_t stride = problem.stride.emplace_back(dice.between(1, 3));
    const int64_t padding = problem.padding.emplace_back(dice.between(0, 3));
    const int64_t window = (weight.emplace_back(dice.between(1, dims == 3 ? 2 : 4)) - 1) *
                               problem.dilation.emplace_back(dice.between(1, 3)) +
                           1;
    const int64_t side = x.emplace_back(std::max<int64_t>(window - 2 * padding, 1) + dice.between(0, 12 / dims));
    y.push_back((side + 2 * padding - window) / stride + 1);
  }
  problem.x = dice.array(x);
  problem.weight = dice.array(weight);
  problem.y = dice.array(y);
  return problem;
}

// Gives `visit` the places in x, the weight and y of each of a convolution's products.
template <class Visit>
void for_each_product(const Convolution& problem, Visit visit) {
  auto position = [](int64_t number, const Shape& shape) {
    Ints digits(shape.size());
    for (size_t dim = shape.size(); dim-- > 0; number /= shape[dim]) digits[dim] = number % shape[dim];
    return digits;
  };
  auto place = [](const Ints& at, const Array& array) {
    return std::inner_product(at.begin(), at.end(), array.strides.begin(), int64_t{0});
  };
  const Shape& weight = problem.weight.shape;
  Shape window = weight;
  window[0] = window[1] = 1;
  for (int64_t result = 0; result < product(problem.y.shape); ++result) {
    const Ints y = position(result, problem.y.shape);
    for (int64_t tap = 0; tap < product(window); ++tap) {
      Ints w = position(tap, window);
      Ints x = y;
      w[0] = y[1];
      x[1] = y[1] / (weight[0] / problem.groups) * weight[1];
      bool inside = true;
      for (size_t dim = 2; dim < x.size(); ++dim) {
        x[dim] = y[dim] * problem.stride[dim - 2] + w[dim] * problem.dilation[dim - 2] - problem.padding[dim - 2];
        inside = inside && x[dim] >= 0 && x[dim] < problem.x.shape[dim];
      }
      for (; inside && w[1] < weight[1]; ++w[1], ++x[1])
        visit(place(x, problem.x), place(w, problem.weight), place(y, problem.y));
    }
  }
}

using Maker = std::shared_ptr<const Primitive> (*)(const Convolution&);

// Returns how many of the three passes each maker has a kernel for.
std::vector<int> expect_the_definition(Convolution problem, Dice& dice, const std::vector<Maker>& makers) {
  using enum Convolution::Pass;
  const std::vector<float> x = dice.values(product(problem.x.shape));
  const std::vector<float> w = dice.values(product(problem.weight.shape));
  const std::vector<float> dy = dice.values(product(problem.y.shape));
  const std::vector<float> bias = dice.values(problem.y.shape[1]);
  const bool has_bias = dice.coin();
  std::vector<float> y(dy.size());
  std::vector<float> dx(x.size());
  std::vector<float> dw(w.size());
  for (size_t at = 0; has_bias && at < y.size(); ++at) y[at] = bias[at / problem.y.strides[1] % bias.size()];
  for_each_product(problem, [&](int64_t in_x, int64_t in_w, int64_t in_y) {
    y[in_y] += x[in_x] * w[in_w];
    dx[in_x] += dy[in_y] * w[in_w];
    dw[in_w] += dy[in_y] * x[in_x];
  });
  std::vector<int> passes(makers.size());
  auto check = [&](Convolution::Pass pass, std::vector<const void*> inputs, const std::vector<float>& expected) {
    problem.pass = pass;
    problem.bias = pass == kForward && has_bias;
    for (size_t maker = 0; maker < makers.size(); ++maker) {
      const auto primitive = makers[maker](problem);
      if (!primitive) continue;
      ++passes[maker];
      struct alignas(64) Line {
        std::array<float, 16> floats = {NAN, NAN, NAN, NAN};
      };
      std::vector<Line> scratch(primitive->scratch_bytes() / sizeof(Line) + 1);
      std::vector<float> got(expected.size(), NAN);
      primitive->run(inputs, got.data(), reinterpret_cast<std::byte*>(scratch.data()));
      EXPECT_TRUE(got == expected) << "pass " << static_cast<int>(pass) << ", maker " << maker;
    }
  };
  check(kForward, {x.data(), w.data(), bias.data()}, y);
  check(kInputGrad, {dy.data(), w.data()}, dx);
  check(kWeightGrad, {dy.data(), x.data()}, dw);
  return passes;
}

TEST(Convolution, BothLibrariesGiveTheDefinitionAndItsGradientsInAnyLayout) {
  int on_onednn = 0;
  for (int seed = 0; seed < 200; ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    const int64_t groups = dice.between(0, 2) == 0 ? 2 : 1;
    const int64_t channels = dice.coin() ? 16 : dice.between(groups == 1 ? 1 : 8, 20);
    const int64_t filters = dice.between(groups == 1 ? 1 : 8, 20);
    const Convolution problem = random_convolution(dice, dice.between(1, 3), groups, channels, filters);
    const auto passes = expect_the_definition(problem, dice, {direct_convolution, onednn::convolution});
    EXPECT_EQ(passes[0], 3);
    on_onednn += passes[1];
  }
  EXPECT_GT(on_onednn, 300);
}

Array channels_last(const Shape& shape) { return {shape, dense_strides(shape, Ints{4, 1, 3, 2})}; }

TEST(Depthwise, GivesTheDefinitionAndItsGradientsForAnyWindowAndNumberOfChannelsAndThreads) {
  const int usual_threads = omp_get_max_threads();
  for (int seed = 0; seed < 100; ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    omp_set_num_threads(seed % 4 == 0 ? 3 : 1);
    Convolution problem = random_convolution(dice, 2, dice.between(2, seed % 4 == 0 ? 1500 : 150), 1, 1);
    problem.x = channels_last(problem.x.shape);
    problem.y = channels_last(problem.y.shape);
    EXPECT_EQ(expect_the_definition(problem, dice, {depthwise_convolution})[0], 3);
  }
  omp_set_num_threads(usual_threads);
}

Convolution random_three_by_three(Dice& dice, int64_t shortest, int64_t longest) {
  Convolution problem{.stride = {1, 1}, .padding = {dice.between(0, 3), dice.between(0, 3)}, .dilation = {1, 1}};
  Shape x = {dice.between(1, 3), dice.between(16, 45)};
  Shape y = {x[0], dice.between(16, 45)};
  for (const int64_t padding : problem.padding) {
    x.push_back(std::max(dice.between(shortest, longest), 3 - 2 * padding));
    y.push_back(x.back() + 2 * padding - 2);
  }
  problem.x = channels_last(x);
  problem.weight = dice.array({y[1], x[1], 3, 3});
  problem.y = channels_last(y);
  return problem;
}

TEST(Winograd, GivesTheDefinitionAndItsGradientsForAnySizePaddingAndNumberOfThreads) {
  const int usual_threads = omp_get_max_threads();
  for (int seed = 0; seed < 60; ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    omp_set_num_threads(seed % 4 == 0 ? 3 : 1);
    // Some have several blocks of tiles.
    const Convolution problem =
        seed % 10 == 0 ? random_three_by_three(dice, 37, 45) : random_three_by_three(dice, 2, 9);
    EXPECT_EQ(expect_the_definition(problem, dice, {winograd_convolution})[0], 3);
  }
  omp_set_num_threads(usual_threads);
}

TEST(Winograd, RoundsNoWorseThanThePlainSum) {
  const Shape images = {2, 64, 12, 12};
  const Shape weight = {64, 64, 3, 3};
  Convolution problem{.x = channels_last(images),
                      .weight = {weight, dense_strides(weight)},
                      .y = channels_last(images),
                      .stride = {1, 1},
                      .padding = {1, 1},
                      .dilation = {1, 1}};
  std::mt19937 engine(0);  // NOLINT(cert-msc51-cpp)
  std::vector<float> x(product(images));
  std::vector<float> w(product(weight));
  for (auto* values : {&x, &w})
    std::ranges::generate(*values, [&] { return std::normal_distribution<float>()(engine); });
  std::vector<double> y(x.size());
  for_each_product(problem, [&](int64_t in_x, int64_t in_w, int64_t in_y) { y[in_y] += double{x[in_x]} * w[in_w]; });
  auto squared_error = [&](const Primitive& primitive) {
    std::vector<float> scratch(primitive.scratch_bytes() / sizeof(float));
    std::vector<float> got(y.size());
    primitive.run(std::array<const void*, 2>{x.data(), w.data()}, got.data(),
                  reinterpret_cast<std::byte*>(scratch.data()));
    return std::inner_product(y.begin(), y.end(), got.begin(), 0.0, std::plus(),
                              [](double exact, float rounded) { return std::pow(exact - rounded, 2); });
  };
  EXPECT_LT(squared_error(*winograd_convolution(problem)), squared_error(*direct_convolution(problem)));
}

TEST(Uniform, ManyCountersAtATimeGiveTheDrawsOfOneAtATime) {
  constexpr int64_t kKey = 0x1234567890abcdef;
  constexpr int64_t kRow = (int64_t{1} << 34) - 1001;  // The second row's counters pass 32 bits.
  const Slice elements(whole_region({3, kRow}), {{{1, 2}}, {{3, 2500}}}, DType::kUInt8);
  std::vector<float> expected(5000);
  for (const int64_t row : {0, 1}) {
    draw_elements<float>(kKey, 24, false, (row + 1) * kRow + 3, 2500,
                         [&](int64_t at, float draw) { expected[row * 2500 + at] = draw; });
  }
  std::vector<float> got(5000);
  draw_uniform(kKey, 24, elements, 0, std::span(got).first(7));
  draw_uniform(kKey, 24, elements, 7, std::span(got).subspan(7));
  EXPECT_EQ(got, expected);
}

TEST(Winograd, AnInfiniteInputGivesWhatThePlainSumGives) {
  const Array images{{1, 16, 4, 4}, {256, 1, 64, 16}};
  const Convolution problem{
      Convolution::Pass::kForward, images, {{16, 16, 3, 3}, {144, 9, 3, 1}}, images, {1, 1}, {1, 1}, {1, 1}};
  const auto primitive = winograd_convolution(problem);
  std::vector<float> x(256, 1);
  const std::vector<float> weight(2304, 1);
  x[0] = INFINITY;
  std::vector<float> y(256);
  const std::unique_ptr<void, void (*)(void*)> scratch(
      std::aligned_alloc(64, (primitive->scratch_bytes() / 64 + 1) * 64), std::free);
  primitive->run(std::array<const void*, 2>{x.data(), weight.data()}, y.data(), static_cast<std::byte*>(scratch.get()));
  EXPECT_EQ(std::ranges::count(y, INFINITY), 4 * 16);
  EXPECT_EQ(std::ranges::count_if(y, [](float each) { return std::isnan(each); }), 0);
}

}  // namespace
}  // namespace meshwright
