#include "kernels/cpu/banded_attention.h"

#include <omp.h>

#include <algorithm>
#include <limits>
#include <utility>

#include "kernels/cpu/bfloat16.h"
#include "kernels/cpu/contraction.h"
#include "kernels/cpu/pairs.h"
#include "kernels/cpu/uniform.h"
#include "kernels/cpu/vector_math.h"

namespace meshwright {
namespace {

// Rows of scores are padded to this, so that none of their loops has a scalar end.
constexpr int64_t kScoresInAVector = 16;
constexpr int64_t kHighestBand = 96;
constexpr int64_t kPairBytes = sizeof(pairs::Pair);
constexpr float kHidden = -std::numeric_limits<float>::infinity();
// The vector exp is slow below this, where its result is negligible beside the row's largest, which is 1.
constexpr float kLeastExponent = -87;

int64_t padded(int64_t count) { return (count + kScoresInAVector - 1) / kScoresInAVector * kScoresInAVector; }
// Each band packs the keys again, and a lower one skips more of them.
int64_t band_height(const BandedAttention& work) {
  return std::min<int64_t>(work.queries, work.causal && work.keys <= 256 ? kHighestBand / 2 : kHighestBand);
}
// An odd number of cache lines, so that the rows fall into different sets.
int64_t row_floats(const BandedAttention& work) { return padded(work.keys) | kScoresInAVector; }
int64_t floats_for_scores(const BandedAttention& work) {
  return row_floats(work) * (1 + band_height(work) * (work.gradient.data == nullptr ? 1 : 2));
}

bool rounds_scores(const BandedAttention& work) { return work.multiplies_pairs && work.dropout == 0; }

// One thread's operands in pairs: the keys and the values turned, whichever of them is summed over, and then the band's
// scores and its rows.
enum Paired { kTurnedKeys, kTurnedValues, kInterleavedKeys, kScores, kRows };

std::array<int64_t, 5> counts_of_pairs(const BandedAttention& work) {
  if (!work.multiplies_pairs) return {};
  const int64_t backward = work.gradient.data == nullptr ? 0 : 1;
  const int64_t width = rounds_scores(work) ? std::max(work.key_width, work.value_width) : 0;
  const int64_t band = rounds_scores(work) ? (band_height(work) + 1) / 2 : 0;
  return {work.key_width / 2 * row_floats(work), backward * work.value_width / 2 * row_floats(work),
          (work.keys + 1) / 2 * width, band * row_floats(work), backward * band * width};
}

// An operand that may be narrow, with the size of the wide copy that one thread has of it at a time.
struct Operand {
  BandedAttention::Heads* heads;
  int64_t rows;
  int64_t width;
  bool of_keys;
  bool is_result;
};

std::array<Operand, 8> operands_of(BandedAttention& work) {
  const int64_t band = band_height(work);
  const bool forward = work.gradient.data == nullptr;
  auto needs = [&](bool is_summed_over) { return !work.multiplies_pairs || (is_summed_over && !rounds_scores(work)); };
  return {{{&work.query, needs(!forward) ? band : 0, work.key_width, false, false},
           {&work.key, needs(!forward) ? work.keys : 0, work.key_width, true, false},
           {&work.value, needs(forward) ? work.keys : 0, work.value_width, true, false},
           {&work.output, band, work.value_width, false, forward},
           {&work.gradient, band, work.value_width, false, false},
           {&work.slopes[0], band, work.key_width, false, true},
           {&work.slopes[1], work.keys, work.key_width, true, true},
           {&work.slopes[2], work.keys, work.value_width, true, true}}};
}

int64_t floats_per_thread(BandedAttention work) {
  int64_t floats = floats_for_scores(work);
  for (const int64_t count : counts_of_pairs(work)) floats += count;
  for (const Operand& each : operands_of(work)) floats += each.heads->is_narrow ? padded(each.rows * each.width) : 0;
  return floats;
}

MESHWRIGHT_FOR_EACH_WIDTH void convert_rows(uint16_t* narrow, int64_t stride, float* wide, int64_t rows, int64_t width,
                                            bool narrows) {
  constexpr int64_t kRowsAhead = 8;
  for (int64_t row = 0; row < rows; ++row, narrow += stride, wide += width) {
    narrows ? bfloat16::narrow(wide, narrow, width, kRowsAhead * stride)
            : bfloat16::widen(narrow, wide, width, kRowsAhead * stride);
  }
}

int threads_for(const BandedAttention& work) {
  return static_cast<int>(std::min<int64_t>(omp_get_max_threads(), work.batch * work.groups));
}

// Returns the largest.
MESHWRIGHT_FOR_EACH_WIDTH float scale_and_mask(float* scores, int64_t visible, int64_t count, float scale,
                                               const float* mask, int64_t mask_stride) {
#pragma omp simd
  for (int64_t key = 0; key < count; ++key) scores[key] *= scale;
  if (mask != nullptr && mask_stride == 1) {
#pragma omp simd
    for (int64_t key = 0; key < visible; ++key) scores[key] += mask[key];
  } else if (mask != nullptr) {
    for (int64_t key = 0; key < visible; ++key) scores[key] += mask[key * mask_stride];
  }
  std::fill(scores + visible, scores + count, kHidden);
  float peak = kHidden;
#pragma omp simd reduction(max : peak)
  for (int64_t key = 0; key < count; ++key) peak = scores[key] > peak ? scores[key] : peak;
  return peak;
}

// Returns their sum.
MESHWRIGHT_FOR_EACH_WIDTH float exponentiate(float* scores, int64_t count, float shift) {
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int64_t key = 0; key < count; ++key) {
    const float exponent = scores[key] - shift;
    const float power = std::exp(exponent < kLeastExponent ? 0 : exponent);
    sum += scores[key] = exponent < kLeastExponent ? 0 : power;
  }
  return sum;
}

// Each draw becomes 0 where it drops its weight, and `factor` elsewhere.
MESHWRIGHT_FOR_EACH_WIDTH void keep(float* draws, int64_t count, float dropout, float factor) {
#pragma omp simd
  for (int64_t key = 0; key < count; ++key) draws[key] = draws[key] >= dropout ? factor : 0;
}

MESHWRIGHT_FOR_EACH_WIDTH void normalise(float* weights, const float* kept, int64_t count, float factor) {
#pragma omp simd
  for (int64_t key = 0; key < count; ++key) weights[key] *= factor * kept[key];
}

MESHWRIGHT_FOR_EACH_WIDTH void multiply_by(float* numbers, int64_t count, float factor) {
#pragma omp simd
  for (int64_t at = 0; at < count; ++at) numbers[at] *= factor;
}

// The gradients of the weights become those of the scores, and the weights are dropped.
MESHWRIGHT_FOR_EACH_WIDTH void pass_back(float* weights, float* slopes, const float* kept, int64_t count, float mean,
                                         float scale) {
#pragma omp simd
  for (int64_t key = 0; key < count; ++key) {
    slopes[key] = (slopes[key] * kept[key] - mean) * weights[key] * scale;
    weights[key] *= kept[key];
  }
}

MESHWRIGHT_FOR_EACH_WIDTH float dot(const float* a, int64_t a_stride, const float* b, int64_t b_stride, int64_t count) {
  float sum = 0;
  if (a_stride == 1 && b_stride == 1) {
#pragma omp simd reduction(+ : sum)
    for (int64_t at = 0; at < count; ++at) sum += a[at] * b[at];
  } else {
    for (int64_t at = 0; at < count; ++at) sum += a[at * a_stride] * b[at * b_stride];
  }
  return sum;
}

// One thread's, for one head of keys and values at a time.
class Bands {
  using Heads = BandedAttention::Heads;
  using Rows = Heads BandedAttention::*;

 public:
  Bands(const BandedAttention& work, float* scratch)
      : given_(work),
        work_(work),
        height_(band_height(work)),
        stride_(row_floats(work)),
        kept_(scratch),
        weights_(kept_ + stride_),
        slopes_(weights_ + height_ * stride_) {
    float* next = std::fill_n(scratch, floats_for_scores(work), 1.0F);
    std::ranges::transform(counts_of_pairs(work), pairs_.begin(), [&](int64_t count) {
      return reinterpret_cast<pairs::Pair*>(std::exchange(next, next + count));
    });
    for (const Operand& each : operands_of(work_)) {
      wide_.push_back(each.heads->is_narrow ? std::exchange(next, next + padded(each.rows * each.width)) : nullptr);
    }
  }

  void run(int64_t item, int64_t group) {
    item_ = item;
    group_ = group;
    const bool backward = work_.gradient.data != nullptr;
    convert(true, false);
    if (work_.multiplies_pairs) pair_keys(backward);
    if (backward) {
      clear(work_.slopes[1], work_.key_width);
      clear(work_.slopes[2], work_.value_width);
    }
    const int64_t sharing = work_.heads / work_.groups;
    for (head_ = group * sharing; head_ < (group + 1) * sharing; ++head_) {
      for (top_ = 0; top_ < work_.queries; top_ += height_) {
        rows_ = std::min(height_, work_.queries - top_);
        keys_ = visible(rows_ - 1);
        convert(false, false);
        compare(&BandedAttention::query, work_.key, kTurnedKeys, work_.key_width, weights_);
        backward ? go_back() : go_forward();
        convert(false, true);
      }
    }
    convert(true, true);
  }

 private:
  // For the narrow operands of the keys, or of the band. Before they are used, it points the work at their wide copies.
  void convert(bool of_keys, bool afterwards) {
    const std::array<Operand, 8> given = operands_of(given_);
    const std::array<Operand, 8> own = operands_of(work_);
    const int64_t first = of_keys ? 0 : top_;
    for (size_t index = 0; index < given.size(); ++index) {
      const auto [heads, most_rows, width, has_keys, is_result] = given[index];
      if (!heads->is_narrow || has_keys != of_keys || most_rows == 0) continue;
      *own[index].heads = {wide_[index] - first * width, {0, 0, width, 1}};
      if (is_result != afterwards) continue;
      convert_rows(heads->at<uint16_t>(item_, of_keys ? group_ : head_, first), heads->strides[2], wide_[index],
                   of_keys ? most_rows : rows_, width, afterwards);
    }
  }

  int64_t visible(int64_t row) const { return work_.causal ? std::min(top_ + row + 1, work_.keys) : work_.keys; }

  void clear(const Heads& slopes, int64_t width) const {
    for (int64_t key = 0; key < work_.keys; ++key) {
      float* row = slopes.at(item_, group_, key);
      if (slopes.strides[3] == 1) std::fill_n(row, width, 0.0F);
      for (int64_t feature = 0; slopes.strides[3] != 1 && feature < width; ++feature)
        row[feature * slopes.strides[3]] = 0;
    }
  }

  pairs::Matrix<const uint16_t> narrow_band(Rows which) const {
    return {(given_.*which).at<uint16_t>(item_, head_, top_), (given_.*which).strides[2]};
  }

  void pair_keys(bool backward) const {
    auto narrow = [&](const Heads& heads) {
      return pairs::Matrix<const uint16_t>{heads.at<uint16_t>(item_, group_, 0), heads.strides[2]};
    };
    pairs::turn(narrow(given_.key), work_.keys, work_.key_width, {pairs_[kTurnedKeys], stride_});
    if (backward) pairs::turn(narrow(given_.value), work_.keys, work_.value_width, {pairs_[kTurnedValues], stride_});
    if (!rounds_scores(work_)) return;
    pairs::interleave(narrow(backward ? given_.key : given_.value), work_.keys,
                      backward ? work_.key_width : work_.value_width, pairs_[kInterleavedKeys]);
  }

  // The three kinds of product: of the band's rows with the keys', and of its scores with either.
  void compare(Rows which, const Heads& keys, Paired turned, int64_t width, float* scores) const {
    if (work_.multiplies_pairs) {
      const auto [narrow, stride] = narrow_band(which);
      return pairs::multiply({rows_,
                              padded(keys_),
                              width / 2,
                              narrow,
                              stride * kPairBytes / 2,
                              kPairBytes,
                              {pairs_[turned], stride_},
                              {scores, stride_}});
    }
    const Heads& rows = work_.*which;
    contract({{rows_, rows.strides[2], stride_},
              {keys_, keys.strides[2], 1},
              {width, rows.strides[3], keys.strides[3]},
              rows.at(item_, head_, top_),
              keys.at(item_, group_, 0),
              scores});
  }
  void gather(const float* scores, const Heads& keys, int64_t width, const Heads& rows) const {
    if (rounds_scores(work_)) {
      pairs::narrow({scores, stride_}, rows_, padded(keys_), pairs_[kScores]);
      return pairs::multiply({rows_,
                              width,
                              (keys_ + 1) / 2,
                              pairs_[kScores],
                              padded(keys_) / 2 * kPairBytes,
                              kPairBytes,
                              {pairs_[kInterleavedKeys], width},
                              {rows.at(item_, head_, top_), rows.strides[2]}});
    }
    contract({{rows_, stride_, rows.strides[2]},
              {width, keys.strides[3], rows.strides[3]},
              {keys_, 1, keys.strides[2]},
              scores,
              keys.at(item_, group_, 0),
              rows.at(item_, head_, top_)});
  }
  void scatter(const float* scores, Rows which, int64_t width, const Heads& keys) const {
    if (rounds_scores(work_)) {
      const int64_t columns = padded(keys_) | kScoresInAVector;
      pairs::interleave(pairs::Matrix<const float>{scores, stride_}, rows_, columns, pairs_[kScores]);
      pairs::interleave(narrow_band(which), rows_, width, pairs_[kRows]);
      return pairs::multiply({keys_,
                              width,
                              (rows_ + 1) / 2,
                              pairs_[kScores],
                              kPairBytes,
                              columns * kPairBytes,
                              {pairs_[kRows], width},
                              {keys.at(item_, group_, 0), keys.strides[2]},
                              true});
    }
    const Heads& rows = work_.*which;
    contract({{keys_, 1, keys.strides[2]},
              {width, rows.strides[3], keys.strides[3]},
              {rows_, stride_, rows.strides[2]},
              scores,
              rows.at(item_, head_, top_),
              keys.at(item_, group_, 0),
              nullptr,
              true});
  }

  // Finishes a row of scores and says which are kept. Returns the largest.
  float prepare(int64_t row) {
    if (work_.noise != nullptr) {
      const int64_t first = ((item_ * work_.heads + head_) * work_.queries + top_ + row) * work_.keys;
      draw_uniform(work_.noise_key, std::numeric_limits<float>::digits, *work_.noise, first,
                   {kept_, static_cast<size_t>(visible(row))});
      keep(kept_, padded(keys_), static_cast<float>(work_.dropout),
           work_.dropout < 1 ? static_cast<float>(1 / (1 - work_.dropout)) : 0);
    }
    const float* mask = work_.mask.data == nullptr ? nullptr : work_.mask.at(item_, head_, top_ + row);
    return scale_and_mask(weights_ + row * stride_, visible(row), padded(keys_), work_.scale, mask,
                          work_.mask.strides[3]);
  }

  void go_forward() {
    std::array<float, kHighestBand> factors{};
    for (int64_t row = 0; row < rows_; ++row) {
      float* weights = weights_ + row * stride_;
      const float peak = prepare(row);
      // A row that is masked throughout attends to nothing.
      const float sum = exponentiate(weights, padded(keys_), peak == kHidden ? 0 : peak);
      *work_.log_sum.at(item_, head_, top_ + row) = sum == 0 ? 0 : peak + std::log(sum);
      factors.at(row) = sum == 0 ? 0 : 1 / sum;
      if (!rounds_scores(work_)) normalise(weights, kept_, padded(keys_), factors.at(row));
    }
    gather(weights_, work_.value, work_.value_width, work_.output);
    // So the largest weight was 1, which rounds to itself.
    for (int64_t row = 0; rounds_scores(work_) && row < rows_; ++row)
      multiply_by(work_.output.at(item_, head_, top_ + row), work_.value_width, factors.at(row));
  }

  void go_back() {
    compare(&BandedAttention::gradient, work_.value, kTurnedValues, work_.value_width, slopes_);
    for (int64_t row = 0; row < rows_; ++row) {
      auto of = [&](const Heads& heads) { return heads.at(item_, head_, top_ + row); };
      prepare(row);
      exponentiate(weights_ + row * stride_, padded(keys_), *of(work_.log_sum));
      const float mean = dot(of(work_.gradient), work_.gradient.strides[3], of(work_.output), work_.output.strides[3],
                             work_.value_width);
      pass_back(weights_ + row * stride_, slopes_ + row * stride_, kept_, padded(keys_), mean, work_.scale);
    }
    gather(slopes_, work_.key, work_.key_width, work_.slopes[0]);
    scatter(slopes_, &BandedAttention::query, work_.key_width, work_.slopes[1]);
    scatter(weights_, &BandedAttention::gradient, work_.value_width, work_.slopes[2]);
  }

  BandedAttention given_;
  BandedAttention work_;      // In single precision throughout.
  std::vector<float*> wide_;  // By operand.
  std::array<pairs::Pair*, 5> pairs_{};
  int64_t height_;
  int64_t stride_;
  float* kept_;  // For one row.
  float* weights_;
  float* slopes_;
  int64_t item_ = 0;
  int64_t group_ = 0;
  int64_t head_ = 0;
  int64_t top_ = 0;
  int64_t rows_ = 0;
  int64_t keys_ = 0;
};

}  // namespace

int64_t BandedAttention::scratch_floats() const { return threads_for(*this) * floats_per_thread(*this); }

void BandedAttention::run(float* scratch) const {
#pragma omp parallel num_threads(threads_for(*this))
  {
    Bands bands(*this, scratch + omp_get_thread_num() * floats_per_thread(*this));
#pragma omp for
    for (int64_t index = 0; index < batch * groups; ++index) bands.run(index / groups, index % groups);
  }
}

}  // namespace meshwright
