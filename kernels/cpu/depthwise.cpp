// Vectors run along the channels. The images are read where they lie, as taps that fall on padding are left out.
#include "kernels/cpu/depthwise.h"

#include <omp.h>

#include <algorithm>
#include <utility>

#include "ir/channels_last.h"
#include "ir/strides.h"
#include "kernels/cpu/contraction.h"
#include "kernels/cpu/vector_math.h"
#include "kernels/cpu/vectors.h"

namespace meshwright {
namespace {

constexpr int64_t kWidestRun = 64;  // Of channels whose sums stay in registers.
constexpr int64_t kProductsOfOneThread = 1 << 18;
constexpr int64_t kPlacesAtOnce = 4;

// A run of channels, in so many vectors.
template <class Lanes, size_t kVectors>
struct Channels {
  using Number = Lanes;
  static constexpr size_t kCount = kVectors;
  static constexpr int64_t kChannels = kCount * sizeof(Number) / sizeof(float);

  static const Loose<Number>* at(const float* start) { return reinterpret_cast<const Loose<Number>*>(start); }
  static Loose<Number>* at(float* start) { return reinterpret_cast<Loose<Number>*>(start); }
};

// Gives `visit` the first channel of each run, and its kind.
template <class Visit>
void for_each_run(bool wide, int64_t first, int64_t end, Visit visit) {
  auto take = [&](auto run) {
    for (; first + run.kChannels <= end; first += run.kChannels) visit(first, run);
  };
  if (wide) {
    take(Channels<Sixteen, 4>());
    take(Channels<Sixteen, 2>());
    take(Channels<Sixteen, 1>());
  }
  take(Channels<Eight, 2>());
  take(Channels<Eight, 1>());
  take(Channels<float, 1>());
}

// One product along one dimension: where its two factors lie.
struct Pair {
  int64_t first;
  int64_t second;
};
// Along one dimension, the products that each place of the result sums.
using Pairs = std::vector<std::vector<Pair>>;

// Places of a row that use the same taps, and lie evenly in the result and in the image.
struct Comb {
  std::vector<Pair> pairs;  // Of the first.
  int64_t place = 0;
  int64_t count = 1;
  int64_t place_step = 0;
  int64_t image_step = 0;
};

std::vector<Comb> combs_of(const Pairs& across) {
  std::vector<Comb> combs;
  for (int64_t place = 0; place < std::ssize(across); ++place) {
    const std::vector<Pair>& pairs = across[place];
    auto extends = [&](Comb& comb) {
      if (!std::ranges::equal(comb.pairs, pairs, {}, &Pair::second, &Pair::second)) return false;
      const int64_t shift = pairs.empty() ? 0 : pairs[0].first - comb.pairs[0].first;
      if (comb.count == 1) comb.place_step = place - comb.place, comb.image_step = shift;
      return place == comb.place + comb.count * comb.place_step && shift == comb.count * comb.image_step;
    };
    const auto comb = std::ranges::find_if(combs, extends);
    comb == combs.end() ? void(combs.push_back({pairs, place})) : void(++comb->count);
  }
  return combs;
}

struct RowToFilter {
  const float* image;
  const float* taps;
  const float* bias;
  float* result;
  std::span<const Pair> down;
  int64_t channels;
};

// From the comb's place number `done` on.
template <class Run, int64_t kPlaces>
void filter_places(const RowToFilter& row, const Comb& comb, int64_t done, int64_t channel) {
  std::array<std::array<typename Run::Number, Run::kCount>, kPlaces> sums{};
  const int64_t step = comb.image_step;
  for (const Pair& down : row.down) {
    for (const Pair& across : comb.pairs) {
      const float* image = row.image + channel + done * step + down.first + across.first;
      const auto* taps = Run::at(row.taps + channel + down.second + across.second);
#pragma GCC unroll 4
      for (size_t at = 0; at < Run::kCount; ++at) {
#pragma GCC unroll 4
        for (int64_t place = 0; place < kPlaces; ++place)
          sums[place][at] += Run::at(image + place * step)[at].lanes * taps[at].lanes;
      }
    }
  }
  const float* bias = row.bias;
  float* result = row.result + channel + (comb.place + done * comb.place_step) * row.channels;
  const int64_t apart = comb.place_step * row.channels;
#pragma GCC unroll 4
  for (int64_t place = 0; place < kPlaces; ++place) {
#pragma GCC unroll 4
    for (size_t at = 0; at < Run::kCount; ++at) {
      Run::at(result + place * apart)[at].lanes =
          bias == nullptr ? sums[place][at] : sums[place][at] + Run::at(bias + channel)[at].lanes;
    }
  }
}

MESHWRIGHT_FOR_EACH_FMA void filter_row(const RowToFilter& row, std::span<const Comb> combs) {
  const bool wide = widest_lanes() == Lanes::kSixteen;
  for (const Comb& comb : combs) {
    int64_t done = 0;
    for (; done + kPlacesAtOnce <= comb.count; done += kPlacesAtOnce) {
      for_each_run(wide, 0, row.channels,
                   [&]<class Run>(int64_t first, Run) { filter_places<Run, kPlacesAtOnce>(row, comb, done, first); });
    }
    for (; done < comb.count; ++done) {
      for_each_run(wide, 0, row.channels,
                   [&]<class Run>(int64_t first, Run) { filter_places<Run, 1>(row, comb, done, first); });
    }
  }
}

// Adds what a row of y's gradient and one of x give to a row of the taps.
MESHWRIGHT_FOR_EACH_FMA void correlate_rows(const float* gradient, const float* image, const Pairs& across,
                                            int64_t channels, int64_t begin, int64_t end, float* taps) {
  for_each_run(widest_lanes() == Lanes::kSixteen, begin, end, [&]<class Run>(int64_t first, Run) {
    float* to = taps + first;
    for (const std::vector<Pair>& columns : across) {
      std::array<typename Run::Number, Run::kCount> sums{};
      for (const Pair& column : columns) {
#pragma GCC unroll 4
        for (size_t at = 0; at < Run::kCount; ++at)
          sums[at] +=
              Run::at(gradient + first + column.first)[at].lanes * Run::at(image + first + column.second)[at].lanes;
      }
#pragma GCC unroll 4
      for (size_t at = 0; at < Run::kCount; ++at) Run::at(to)[at].lanes += sums[at];
      to += channels;
    }
  });
}

class DepthwiseConvolution final : public Primitive {
  using enum Convolution::Pass;

 public:
  explicit DepthwiseConvolution(const Convolution& problem)
      : problem_(problem),
        channels_(problem.groups),
        down_(pairs_along(2, problem.weight.shape[3] * channels_)),
        across_(pairs_along(3, channels_)),
        combs_(problem.pass == kWeightGrad ? std::vector<Comb>() : combs_of(across_)),
        shares_(product(problem.y.shape) * product(problem.weight.shape) / channels_ >= kProductsOfOneThread) {}

  // The weight or its gradient, with the channels innermost.
  size_t scratch_bytes() const override { return product(problem_.weight.shape) * sizeof(float); }

  void run(std::span<const void* const> inputs, void* result, std::byte* scratch) const override {
    auto input = [&](int index) { return static_cast<const float*>(inputs[index]); };
    auto* taps = reinterpret_cast<float*>(scratch);
    auto* to = static_cast<float*>(result);
    if (problem_.pass == kWeightGrad) {
      correlate(input(0), input(1), taps);
      for_each_weight([&](int64_t in_weight, int64_t in_taps) { to[in_weight] = taps[in_taps]; });
    } else {
      for_each_weight([&](int64_t in_weight, int64_t in_taps) { taps[in_taps] = input(1)[in_weight]; });
      filter(input(0), taps, problem_.bias ? input(2) : nullptr, to);
    }
  }

 private:
  Pairs pairs_along(size_t dim, int64_t tap_stride) const {
    const Convolution::Pass pass = problem_.pass;
    Pairs pairs((pass == kForward ? problem_.y : pass == kInputGrad ? problem_.x : problem_.weight).shape[dim]);
    for (int64_t y = 0; y < problem_.y.shape[dim]; ++y) {
      for (int64_t tap = 0; tap < problem_.weight.shape[dim]; ++tap) {
        const int64_t x = y * problem_.stride[dim - 2] + tap * problem_.dilation[dim - 2] - problem_.padding[dim - 2];
        if (x < 0 || x >= problem_.x.shape[dim]) continue;
        const int64_t in_x = x * problem_.x.strides[dim];
        const int64_t in_y = y * problem_.y.strides[dim];
        if (pass == kForward) pairs[y].push_back({in_x, tap * tap_stride});
        if (pass == kInputGrad) pairs[x].push_back({in_y, tap * tap_stride});
        if (pass == kWeightGrad) pairs[tap].push_back({in_y, in_x});
      }
    }
    return pairs;
  }

  template <class Visit>
  void for_each_weight(Visit visit) const {
    const auto& [shape, strides] = problem_.weight;
    for (int64_t tap = 0; tap < shape[2] * shape[3]; ++tap) {
      const int64_t start = tap / shape[3] * strides[2] + tap % shape[3] * strides[3];
      for (int64_t channel = 0; channel < channels_; ++channel)
        visit(start + channel * strides[0], tap * channels_ + channel);
    }
  }

  void filter(const float* images, const float* taps, const float* bias, float* result) const {
    const int64_t image_stride = (problem_.pass == kForward ? problem_.x : problem_.y).strides[0];
    const int64_t height = std::ssize(down_);
#pragma omp parallel for if (shares_)
    for (int64_t row = 0; row < problem_.x.shape[0] * height; ++row) {
      filter_row({images + row / height * image_stride, taps, bias, result + row * std::ssize(across_) * channels_,
                  down_[row % height], channels_},
                 combs_);
    }
  }

  // Threads share out the channels, so that no sum's order depends on their number.
  void correlate(const float* gradient, const float* images, float* taps) const {
    std::fill_n(taps, product(problem_.weight.shape), 0.0F);
    const int64_t runs = (channels_ + kWidestRun - 1) / kWidestRun;
#pragma omp parallel if (shares_)
    {
      auto bound = [&](int64_t thread) {
        return std::min(runs * thread / omp_get_num_threads() * kWidestRun, channels_);
      };
      const int64_t begin = bound(omp_get_thread_num());
      const int64_t end = bound(omp_get_thread_num() + 1);
      for (int64_t image = 0; image < problem_.x.shape[0]; ++image) {
        // The taps keep pace with each other, and so find their rows in the cache.
        for (size_t row = 0; std::cmp_less(row, problem_.y.shape[2]); ++row) {
          for (size_t tap = 0; tap < down_.size(); ++tap) {
            if (row >= down_[tap].size()) continue;
            correlate_rows(gradient + image * problem_.y.strides[0] + down_[tap][row].first,
                           images + image * problem_.x.strides[0] + down_[tap][row].second, across_, channels_, begin,
                           end, taps + tap * across_.size() * channels_);
          }
        }
      }
    }
  }

  Convolution problem_;
  int64_t channels_;
  Pairs down_;
  Pairs across_;
  std::vector<Comb> combs_;
  bool shares_;
};

}  // namespace

std::shared_ptr<const Primitive> depthwise_convolution(const Convolution& problem) {
  auto suits = [&](const Array& images) {
    return images.shape.size() == kChannelsLast.size() && images.shape[1] == problem.groups &&
           same_strides(images.shape, images.strides, dense_strides(images.shape, kChannelsLast));
  };
  if (problem.groups == 1 || !suits(problem.x) || !suits(problem.y)) return nullptr;
  return std::make_shared<DepthwiseConvolution>(problem);
}

}  // namespace meshwright
