// Each 2×2 tile of y depends on a 4×4 patch of x. Patches, tiles and filters are transformed to 16 planes, between
// which the convolution is 16 separate matrix products. The input's gradient is a convolution with the filters turned
// round, and the weight's is the product of the patches' and the tiles' planes.
#include "kernels/cpu/winograd.h"

#include <algorithm>

#include <cmath>
#include "kernels/cpu/direct.h"
#include "kernels/cpu/tiles.h"
#include "kernels/cpu/vector_math.h"
#include "kernels/cpu/vectors.h"

namespace meshwright {
namespace {

constexpr int kPlanes = 16;
constexpr int64_t kFewestChannels = 16;
// The planes of a block of tiles should stay in the cache, but the filters' planes are packed anew for each block.
constexpr int64_t kBlockFloats = 1 << 18;
constexpr int64_t kFewestInABlock = 204;
constexpr int64_t kMostFilterFloats = 1 << 23;

template <class Number, size_t kSide>
using Line = std::array<Number, kSide>;

// The transforms along one dimension.
struct FromPatch {
  template <class Number>
  static Line<Number, 4> of(const Line<Number, 4>& x) {
    return {x[0] - x[2], x[1] + x[2], x[2] - x[1], x[1] - x[3]};
  }
};
struct FromTile {
  template <class Number>
  static Line<Number, 4> of(const Line<Number, 2>& y) {
    return {y[0], y[0] + y[1], y[0] - y[1], -y[1]};
  }
};
struct ToTile {
  template <class Number>
  static Line<Number, 2> of(const Line<Number, 4>& m) {
    return {m[0] + m[1] + m[2], m[1] - m[2] - m[3]};
  }
};
struct FromFilter {
  template <class Number>
  static Line<Number, 4> of(const Line<Number, 3>& w) {
    return {w[0], 0.5F * (w[0] + w[2] + w[1]), 0.5F * (w[0] + w[2] - w[1]), w[2]};
  }
};
struct ToFilter {
  template <class Number>
  static Line<Number, 3> of(const Line<Number, 4>& m) {
    return {m[0] + 0.5F * (m[1] + m[2]), 0.5F * (m[1] - m[2]), 0.5F * (m[1] + m[2]) + m[3]};
  }
};

// Each place of a square has a pointer, behind which lie its values for all channels.
template <class Float, size_t kSide>
using Square = std::array<Float*, kSide * kSide>;

// Applies it along both dimensions, for as many channels as a Number has.
template <class Along, class Number, size_t kFrom, size_t kTo>
void transform_at(const Square<const float, kFrom>& from, const Square<float, kTo>& to, int64_t channel) {
  std::array<Line<Number, kTo>, kFrom> rows{};
  Line<Number, kFrom> line{};
#pragma GCC unroll 4
  for (size_t row = 0; row < kFrom; ++row) {
#pragma GCC unroll 4
    for (size_t column = 0; column < kFrom; ++column)
      line[column] = reinterpret_cast<const Loose<Number>*>(from[row * kFrom + column] + channel)->lanes;
    rows[row] = Along::of(line);
  }
#pragma GCC unroll 4
  for (size_t column = 0; column < kTo; ++column) {
#pragma GCC unroll 4
    for (size_t row = 0; row < kFrom; ++row) line[row] = rows[row][column];
    const Line<Number, kTo> made = Along::of(line);
#pragma GCC unroll 4
    for (size_t row = 0; row < kTo; ++row)
      reinterpret_cast<Loose<Number>*>(to[row * kTo + column] + channel)->lanes = made[row];
  }
}

template <class Along, size_t kFrom, size_t kTo>
void transform(const Square<const float, kFrom>& from, const Square<float, kTo>& to, int64_t channels) {
  int64_t channel = 0;
  for (; channel + 8 <= channels; channel += 8) transform_at<Along, Eight, kFrom, kTo>(from, to, channel);
  for (; channel < channels; ++channel) transform_at<Along, float, kFrom, kTo>(from, to, channel);
}

// Things that lie so far apart spread over all of the cache's sets.
int64_t odd_lines(int64_t floats) { return ((floats + kLine - 1) / kLine | 1) * kLine; }

// Sixteen matrices.
struct Planes {
  Planes() = default;
  Planes(int64_t rows, int64_t width)
      : columns(width), row_stride(odd_lines(width)), stride(odd_lines(rows * row_stride)) {}

  int64_t floats() const { return kPlanes * stride; }
  template <class Float>
  std::array<Float*, kPlanes> at(Float* planes, int64_t row, int64_t column = 0) const {
    std::array<Float*, kPlanes> places{};
    for (int plane = 0; plane < kPlanes; ++plane) places[plane] = planes + plane * stride + row * row_stride + column;
    return places;
  }

  int64_t columns = 0;
  int64_t row_stride = 0;
  int64_t stride = 0;
};

// Images as squares, one for each tile. Neighbours begin two pixels apart.
struct Tiling {
  // Those that lie outside the image are `outside`.
  template <int64_t kSide, class Float>
  std::array<Float*, kSide * kSide> pixels(Float* data, int64_t tile, Float* outside) const {
    const int64_t top = tile / across % down * 2 - margin[0];
    const int64_t left = tile % across * 2 - margin[1];
    Float* image = data + tile / (down * across) * images.strides[0];
    std::array<Float*, kSide * kSide> places{};
    for (int64_t place = 0; place < kSide * kSide; ++place) {
      const int64_t row = top + place / kSide;
      const int64_t column = left + place % kSide;
      const bool inside = row >= 0 && row < images.shape[2] && column >= 0 && column < images.shape[3];
      places[place] = inside ? image + row * images.strides[2] + column * images.strides[3] : outside;
    }
    return places;
  }

  Array images;
  int64_t down = 0;
  int64_t across = 0;
  std::array<int64_t, 2> margin{};
};

// The weight as a matrix of 3×3 filters, with a row for each channel of the patches.
struct Filters {
  // Calls `visit(place in the weight, tap, column)` for some columns of a row.
  template <class Visit>
  void for_each(int64_t row, int64_t first, int64_t count, Visit visit) const {
    for (int64_t column = 0; column < count; ++column) {
      const int64_t filter = row * row_stride + (first + column) * column_stride;
#pragma GCC unroll 9
      for (size_t tap = 0; tap < taps.size(); ++tap) visit(filter + taps[tap], tap, column);
    }
  }

  int64_t row_stride = 0;
  int64_t column_stride = 0;
  std::array<int64_t, 9> taps{};
};

// Some filters, by tap.
struct Taps {
  static constexpr int64_t kWidth = 32;

  template <class Float>
  std::array<Float*, 9> rows() {
    std::array<Float*, 9> places{};
    for (size_t tap = 0; tap < places.size(); ++tap) places[tap] = values[tap].data();
    return places;
  }

  alignas(64) std::array<std::array<float, kWidth>, 9> values;
};

MESHWRIGHT_FOR_EACH_WIDTH void read_patch(const Tiling& tiling, const float* images, int64_t tile, const float* zeros,
                                          const Planes& planes, float* to) {
  transform<FromPatch, 4, 4>(tiling.pixels<4>(images, tile, zeros), planes.at(to, 0), planes.columns);
}

MESHWRIGHT_FOR_EACH_WIDTH void read_tile(const Tiling& tiling, const float* images, int64_t tile, const float* zeros,
                                         const Planes& planes, float* to) {
  transform<FromTile, 2, 4>(tiling.pixels<2>(images, tile, zeros), planes.at(to, 0), planes.columns);
}

// Pixels outside the image overwrite the first plane.
MESHWRIGHT_FOR_EACH_WIDTH void write_tile(const Planes& planes, float* from, const Tiling& tiling, float* images,
                                          int64_t tile) {
  transform<ToTile, 4, 2>(planes.at<const float>(from, 0), tiling.pixels<2>(images, tile, from), planes.columns);
}

MESHWRIGHT_FOR_EACH_WIDTH void read_filters(const Filters& filters, const float* weight, int64_t row, int64_t first,
                                            const Planes& planes, float* to) {
  const int64_t count = std::min(Taps::kWidth, planes.columns - first);
  Taps taps;  // NOLINT(cppcoreguidelines-pro-type-member-init)
  filters.for_each(row, first, count,
                   [&](int64_t at, size_t tap, int64_t column) { taps.values[tap][column] = weight[at]; });
  transform<FromFilter, 3, 4>(taps.rows<const float>(), planes.at(to, row, first), count);
}

MESHWRIGHT_FOR_EACH_WIDTH void write_filters(const Planes& planes, const float* from, int64_t row, int64_t first,
                                             const Filters& filters, float* weight) {
  const int64_t count = std::min(Taps::kWidth, planes.columns - first);
  Taps taps;  // NOLINT(cppcoreguidelines-pro-type-member-init)
  transform<ToFilter, 4, 3>(planes.at(from, row, first), taps.rows<float>(), count);
  filters.for_each(row, first, count,
                   [&](int64_t at, size_t tap, int64_t column) { weight[at] = taps.values[tap][column]; });
}

class WinogradConvolution final : public Primitive {
 public:
  explicit WinogradConvolution(const Convolution& problem) : pass_(problem.pass), bias_(problem.bias) {
    const bool turned = pass_ == Convolution::Pass::kInputGrad;
    const Array& tiled = turned ? problem.x : problem.y;
    tiles_ = {tiled, (tiled.shape[2] + 1) / 2, (tiled.shape[3] + 1) / 2};
    patches_ = {turned ? problem.y : problem.x, tiles_.down, tiles_.across};
    for (const int dim : {0, 1}) patches_.margin[dim] = turned ? 2 - problem.padding[dim] : problem.padding[dim];
    const Ints& w = problem.weight.strides;
    const bool forward = pass_ == Convolution::Pass::kForward;
    filters_ = {w[forward ? 1 : 0], w[forward ? 0 : 1]};
    for (int tap = 0; tap < 9; ++tap) filters_.taps[turned ? 8 - tap : tap] = tap / 3 * w[2] + tap % 3 * w[3];
    filter_rows_ = problem.weight.shape[forward ? 1 : 0];
    filter_planes_ = {filter_rows_, problem.weight.shape[forward ? 0 : 1]};

    count_ = tiled.shape[0] * tiles_.down * tiles_.across;
    const int64_t most = std::max(kFewestInABlock, kBlockFloats / kPlanes / (problem.x.shape[1] + problem.y.shape[1]));
    const int64_t blocks = (count_ + most - 1) / most;
    block_ = ((count_ + blocks - 1) / blocks + kTileRows - 1) / kTileRows * kTileRows;
    patch_planes_ = {block_, patches_.images.shape[1]};
    tile_planes_ = {block_, tiled.shape[1]};
    zeros_.resize(std::max(patch_planes_.columns, tile_planes_.columns));
  }

  size_t scratch_bytes() const override {
    return (filter_planes_.floats() + patch_planes_.floats() + tile_planes_.floats()) * sizeof(float);
  }

  void run(std::span<const void* const> inputs, void* result, std::byte* scratch) const override {
    auto input = [&](int index) { return static_cast<const float*>(inputs[index]); };
    auto* filters = reinterpret_cast<float*>(scratch);
    const Scratch planes{filters, filters + filter_planes_.floats(),
                         filters + filter_planes_.floats() + patch_planes_.floats()};
#pragma omp parallel
    if (pass_ == Convolution::Pass::kWeightGrad) {
      correlate(input(0), input(1), static_cast<float*>(result), planes);
    } else {
      convolve(input(0), input(1), bias_ ? input(2) : nullptr, static_cast<float*>(result), planes);
    }
  }

 private:
  struct Scratch {
    float* filters;
    float* patches;
    float* tiles;
  };

  // All threads call these, and share each loop.
  void convolve(const float* images, const float* weight, const float* bias, float* result, Scratch planes) const {
    for_each_run_of_filters([&](int64_t row, int64_t first) {
      read_filters(filters_, weight, row, first, filter_planes_, planes.filters);
    });
    for (int64_t first = 0; first < count_; first += block_) {
      const int64_t count = std::min(block_, count_ - first);
      read_patches(images, first, count, planes.patches);
#pragma omp for
      for (int plane = 0; plane < kPlanes; ++plane) {
        // Each pixel of a tile has that plane in its sum once.
        constexpr int kInEveryPixel = 5;
        contract({{count, patch_planes_.row_stride, tile_planes_.row_stride},
                  {tile_planes_.columns, 1, 1},
                  {patch_planes_.columns, 1, filter_planes_.row_stride},
                  planes.patches + plane * patch_planes_.stride,
                  planes.filters + plane * filter_planes_.stride,
                  planes.tiles + plane * tile_planes_.stride,
                  plane == kInEveryPixel ? bias : nullptr});
      }
#pragma omp for nowait
      for (int64_t row = 0; row < count; ++row)
        write_tile(tile_planes_, planes.tiles + row * tile_planes_.row_stride, tiles_, result, first + row);
    }
  }

  void correlate(const float* gradient, const float* images, float* result, Scratch planes) const {
    for (int64_t first = 0; first < count_; first += block_) {
      const int64_t count = std::min(block_, count_ - first);
      read_patches(images, first, count, planes.patches);
#pragma omp for
      for (int64_t row = 0; row < count; ++row) {
        read_tile(tiles_, gradient, first + row, zeros_.data(), tile_planes_,
                  planes.tiles + row * tile_planes_.row_stride);
      }
#pragma omp for
      for (int plane = 0; plane < kPlanes; ++plane) {
        contract({{tile_planes_.columns, 1, filter_planes_.row_stride},
                  {patch_planes_.columns, 1, 1},
                  {count, tile_planes_.row_stride, patch_planes_.row_stride},
                  planes.tiles + plane * tile_planes_.stride,
                  planes.patches + plane * patch_planes_.stride,
                  planes.filters + plane * filter_planes_.stride,
                  nullptr,
                  first > 0});
      }
    }
    for_each_run_of_filters([&](int64_t row, int64_t first) {
      write_filters(filter_planes_, planes.filters, row, first, filters_, result);
    });
  }

  void read_patches(const float* images, int64_t first, int64_t count, float* planes) const {
#pragma omp for
    for (int64_t row = 0; row < count; ++row)
      read_patch(patches_, images, first + row, zeros_.data(), patch_planes_, planes + row * patch_planes_.row_stride);
  }

  // In the weight's own order.
  template <class Visit>
  void for_each_run_of_filters(Visit visit) const {
    const int64_t runs = (filter_planes_.columns + Taps::kWidth - 1) / Taps::kWidth;
    const bool by_rows = filters_.row_stride > filters_.column_stride;
#pragma omp for
    for (int64_t at = 0; at < filter_rows_ * runs; ++at)
      visit(by_rows ? at / runs : at % filter_rows_, (by_rows ? at % runs : at / filter_rows_) * Taps::kWidth);
  }

  Convolution::Pass pass_;
  bool bias_;
  Tiling patches_;
  Tiling tiles_;
  Filters filters_;
  int64_t filter_rows_;
  int64_t count_;  // These two in tiles.
  int64_t block_;
  Planes filter_planes_;
  Planes patch_planes_;
  Planes tile_planes_;
  std::vector<float> zeros_;
};

// The transforms subtract an input from itself, so an infinite one gives NaN where the plain sum may not.
class ExactAtInfinity final : public Primitive {
 public:
  explicit ExactAtInfinity(const Convolution& problem) : fast_(problem), plain_(direct_convolution(problem)) {
    floats_ = product(std::array{problem.y, problem.x, problem.weight}[static_cast<int>(problem.pass)].shape);
  }

  size_t scratch_bytes() const override { return std::max(fast_.scratch_bytes(), plain_->scratch_bytes()); }

  void run(std::span<const void* const> inputs, void* result, std::byte* scratch) const override {
    fast_.run(inputs, result, scratch);
    const auto* floats = static_cast<const float*>(result);
    int has_nan = 0;
#pragma omp parallel for simd reduction(| : has_nan)
    for (int64_t index = 0; index < floats_; ++index) has_nan |= std::isnan(floats[index]) ? 1 : 0;
    if (has_nan != 0) plain_->run(inputs, result, scratch);
  }

 private:
  WinogradConvolution fast_;
  std::shared_ptr<const Primitive> plain_;
  int64_t floats_ = 0;
};

}  // namespace

std::shared_ptr<const Primitive> winograd_convolution(const Convolution& problem) {
  const Shape& weight = problem.weight.shape;
  const Ints ones = {1, 1};
  const bool fits = problem.stride == ones && problem.dilation == ones && problem.groups == 1 && weight[2] == 3 &&
                    weight[3] == 3 && problem.x.strides[1] == 1 && problem.y.strides[1] == 1;
  if (!fits || std::min(weight[0], weight[1]) < kFewestChannels || kPlanes * weight[0] * weight[1] > kMostFilterFloats)
    return nullptr;
  return std::make_shared<ExactAtInfinity>(problem);
}

}  // namespace meshwright
