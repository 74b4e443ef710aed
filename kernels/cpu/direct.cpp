#include "kernels/cpu/direct.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <utility>

#include "kernels/cpu/contraction.h"

namespace meshwright {
namespace {

// With fewer channels, most of a tile's columns would be padding.
constexpr int64_t kFewestInAGroup = 8;
// From so many filters on, gathering the images' windows costs less than scattering the weight's gradient.
constexpr int64_t kManyFilters = 256;
constexpr int64_t kCopiedByOneThread = 1 << 16;

const float* floats(const void* data) { return static_cast<const float*>(data); }

class DirectMatmul final : public Primitive {
 public:
  DirectMatmul(Array a, Array b, bool bias) : a_(std::move(a)), b_(std::move(b)), bias_(bias) {}

  size_t scratch_bytes() const override { return 0; }

  void run(std::span<const void* const> inputs, void* result, std::byte*) const override {
    const size_t down = a_.shape.size() - 2;
    const int64_t rows = a_.shape[down];
    const int64_t columns = b_.shape.back();
    const int64_t batch = down == 0 ? 1 : a_.shape[0];
#pragma omp parallel for if (batch >= 8)
    for (int64_t item = 0; item < batch; ++item) {
      contract({{rows, a_.strides[down], columns},
                {columns, b_.strides.back(), 1},
                {a_.shape.back(), a_.strides.back(), b_.strides[down]},
                floats(inputs[0]) + item * a_.strides[0],
                floats(inputs[1]) + item * b_.strides[0],
                static_cast<float*>(result) + item * rows * columns,
                bias_ ? floats(inputs[2]) : nullptr});
    }
  }

 private:
  Array a_;
  Array b_;
  bool bias_;
};

// Images as they lie, or a copy of them in a frame of zeros, with the channels innermost.
class Framed {
 public:
  Framed() = default;
  // By dimension of the images: how far is read before their first pixel, and up to where.
  Framed(const Array& images, const Ints& before, const Ints& end) : given_(images), strides_(images.strides) {
    const size_t dims = images.shape.size();
    bool copies = false;
    for (size_t dim = 2; dim < dims; ++dim) copies = copies || before[dim] > 0 || end[dim] > images.shape[dim];
    if (!copies) return;
    // Pixels that lie a large power of two apart fall into the same cache sets.
    floats_ = images.shape[1] + (images.shape[1] % 128 == 0 ? 16 : 0);
    strides_[1] = 1;
    for (size_t dim = dims; dim-- > 2;) {
      strides_[dim] = floats_;
      origin_ += std::max<int64_t>(before[dim], 0) * floats_;
      floats_ *= std::max<int64_t>(before[dim], 0) + std::max(end[dim], images.shape[dim]);
    }
    strides_[0] = floats_;
    for (size_t dim = 2; dim < dims; ++dim) pixels_.nest({images.shape[dim], {images.strides[dim], strides_[dim]}});
  }

  size_t bytes() const { return floats_ == 0 ? 0 : floats_ * given_.shape[0] * sizeof(float); }
  const Ints& strides() const { return strides_; }

  // The first pixel.
  const float* make(const float* images, std::byte* scratch) const {
    if (floats_ == 0) return images;
    auto* frames = reinterpret_cast<float*>(scratch);
#pragma omp parallel for if (floats_ >= kCopiedByOneThread)
    for (int64_t image = 0; image < given_.shape[0]; ++image)
      copy(images + image * given_.strides[0], frames + image * floats_);
    return frames + origin_;
  }

 private:
  void copy(const float* image, float* frame) const {
    constexpr int64_t kAtOnce = 64;
    std::array<int64_t, kAtOnce> from{};
    std::array<int64_t, kAtOnce> to{};
    const int64_t channels = given_.shape[1];
    const int64_t stride = given_.strides[1];
    float* filled = frame;
    for (int64_t first = 0; first < pixels_.extent(); first += kAtOnce) {
      const int64_t count = std::min(kAtOnce, pixels_.extent() - first);
      pixels_.list_offsets(first, count, from.data(), to.data());
      for (int64_t at = 0; at < count; ++at) {
        float* pixel = frame + origin_ + to[at];
        std::fill(filled, pixel, 0.0F);
        filled = pixel + channels;
        if (stride == 1) {
          std::memcpy(pixel, image + from[at], channels * sizeof(float));
        } else {
          for (int64_t channel = 0; channel < channels; ++channel) pixel[channel] = image[from[at] + channel * stride];
        }
      }
    }
    std::fill(filled, frame + floats_, 0.0F);
  }

  Array given_;
  Ints strides_;
  Index pixels_;
  int64_t floats_ = 0;  // For each image.
  int64_t origin_ = 0;
};

// Along one dimension, the pixels of x at `first`, `first + stride` and so on all get their gradient through the same
// taps of the filter, each from neighbouring pixels of y.
struct Phase {
  int64_t first = 0;
  int64_t pixels = 0;
  int64_t taps = 0;
  int64_t first_tap = 0;
  int64_t tap_step = 1;
  int64_t source = 0;       // In y, for the first pixel and the first tap.
  int64_t source_step = 0;  // From one tap to the next.
};

std::vector<Phase> phases_of(const Convolution& problem, size_t dim) {
  const int64_t stride = problem.stride[dim - 2];
  const int64_t dilation = problem.dilation[dim - 2];
  const int64_t common = std::gcd(stride, dilation);
  std::vector<Phase> phases;
  for (int64_t first = 0; first < std::min(stride, problem.x.shape[dim]); ++first) {
    Phase phase{.first = first,
                .pixels = (problem.x.shape[dim] - first + stride - 1) / stride,
                .tap_step = stride / common,
                .source_step = -dilation / common};
    for (int64_t tap = 0; tap < problem.weight.shape[dim]; ++tap) {
      const int64_t reach = first + problem.padding[dim - 2] - tap * dilation;
      if (reach % stride != 0 || phase.taps++ > 0) continue;
      phase.first_tap = tap;
      phase.source = reach / stride;
    }
    phases.push_back(phase);
  }
  return phases;
}

class DirectConvolution final : public Primitive {
 public:
  explicit DirectConvolution(const Convolution& problem)
      : problem_(problem),
        dims_(problem.x.shape.size()),
        channels_(problem.weight.shape[1]),
        filters_(problem.weight.shape[0] / problem.groups) {
    if (problem.pass == Convolution::Pass::kInputGrad) {
      plan_input_grad();
    } else {
      plan_over_windows();
    }
  }

  size_t scratch_bytes() const override { return framed_.bytes(); }

  void run(std::span<const void* const> inputs, void* result, std::byte* scratch) const override {
    std::array operands = {floats(inputs[0]), floats(inputs[1])};
    const float*& images = operands[problem_.pass == Convolution::Pass::kWeightGrad ? 1 : 0];
    images = framed_.make(images, scratch);
    for (int64_t group = 0; group < problem_.groups; ++group) {
      for (const Part& part : parts_) {
        auto offset = [&](int operand) { return part.offsets[operand] + group * group_strides_[operand]; };
        contract({part.rows, part.columns, part.depth, operands[0] + offset(0), operands[1] + offset(1),
                  static_cast<float*>(result) + offset(2),
                  problem_.bias ? floats(inputs[2]) + group * filters_ : nullptr});
      }
    }
  }

 private:
  struct Part {
    Index rows, columns, depth;
    std::array<int64_t, 3> offsets{};  // In a, b and c.
  };

  // The forward pass and the weight's gradient.
  void plan_over_windows() {
    Ints before(dims_);
    Ints end(dims_);
    for (size_t dim = 2; dim < dims_; ++dim) {
      before[dim] = problem_.padding[dim - 2];
      end[dim] = (problem_.y.shape[dim] - 1) * problem_.stride[dim - 2] +
                 (problem_.weight.shape[dim] - 1) * problem_.dilation[dim - 2] + 1 - before[dim];
    }
    framed_ = Framed(problem_.x, before, end);
    const Ints& x = framed_.strides();
    const Ints& y = problem_.y.strides;
    const Ints& w = problem_.weight.strides;
    const bool forward = problem_.pass == Convolution::Pass::kForward;
    const bool taps_first = w[1] == 1 || (!forward && filters_ < kManyFilters && x[1] == 1 && channels_ % 16 == 0);

    Index pixels;
    Index window;
    auto nest_pixels = [&](int64_t extent, int64_t in_x, int64_t in_y) {
      pixels.nest({extent, {forward ? in_x : in_y, forward ? in_y : in_x}});
    };
    int64_t corner = 0;
    nest_pixels(problem_.y.shape[0], x[0], y[0]);
    if (!taps_first) window.nest({channels_, {x[1], w[1]}});
    for (size_t dim = 2; dim < dims_; ++dim) {
      nest_pixels(problem_.y.shape[dim], x[dim] * problem_.stride[dim - 2], y[dim]);
      window.nest({problem_.weight.shape[dim], {x[dim] * problem_.dilation[dim - 2], w[dim]}});
      corner -= before[dim] * x[dim];
    }
    if (taps_first) window.nest({channels_, {x[1], w[1]}});
    if (forward) {
      parts_ = {{pixels, {filters_, w[0], y[1]}, window, {corner, 0, 0}}};
      group_strides_ = {channels_ * x[1], filters_ * w[0], filters_ * y[1]};
    } else {
      parts_ = {{{filters_, y[1], w[0]}, window, pixels, {0, corner, 0}}};
      group_strides_ = {filters_ * y[1], channels_ * x[1], filters_ * w[0]};
    }
  }

  void plan_input_grad() {
    std::vector<std::vector<Phase>> phases(dims_);
    Ints before(dims_);
    Ints end(dims_);
    for (size_t dim = 2; dim < dims_; ++dim) {
      phases[dim] = phases_of(problem_, dim);
      for (const Phase& phase : phases[dim]) {
        if (phase.taps == 0) continue;
        before[dim] = std::max(before[dim], -phase.source - (phase.taps - 1) * phase.source_step);
        end[dim] = std::max(end[dim], phase.source + phase.pixels);
      }
    }
    framed_ = Framed(problem_.y, before, end);
    const Ints& x = problem_.x.strides;
    const Ints& y = framed_.strides();
    const Ints& w = problem_.weight.strides;
    group_strides_ = {filters_ * y[1], filters_ * w[0], channels_ * x[1]};
    parts_ = {{{problem_.x.shape[0], y[0], x[0]}, {channels_, w[1], x[1]}, {filters_, y[1], w[0]}}};
    for (size_t dim = 2; dim < dims_; ++dim) {
      for (const Part& outer : std::exchange(parts_, {})) {
        for (const Phase& phase : phases[dim]) {
          Part& part = parts_.emplace_back(outer);
          part.rows.nest({phase.pixels, {y[dim], x[dim] * problem_.stride[dim - 2]}});
          part.depth.nest({phase.taps, {y[dim] * phase.source_step, w[dim] * phase.tap_step}});
          part.offsets[0] += phase.source * y[dim];
          part.offsets[1] += phase.first_tap * w[dim];
          part.offsets[2] += phase.first * x[dim];
        }
      }
    }
  }

  Convolution problem_;
  size_t dims_;
  int64_t channels_;  // These two in each group.
  int64_t filters_;
  Framed framed_;
  std::vector<Part> parts_;
  std::array<int64_t, 3> group_strides_{};
};

}  // namespace

std::shared_ptr<const Primitive> direct_convolution(const Convolution& problem) {
  const int64_t fewest = std::min(problem.weight.shape[1], problem.weight.shape[0] / problem.groups);
  if (problem.groups > 1 && fewest < kFewestInAGroup) return nullptr;
  return std::make_shared<DirectConvolution>(problem);
}

std::shared_ptr<const Primitive> direct_matmul(const Array& a, const Array& b, bool bias) {
  return std::make_shared<DirectMatmul>(a, b, bias);
}

}  // namespace meshwright
