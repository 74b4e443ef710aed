// Pointwise's interpreter, compiled once for each width of vector.
#include <numeric>
#include <utility>

#include "ir/elements.h"
#include "kernels/cpu/bfloat16.h"
#include "kernels/cpu/pointwise.h"
#include "kernels/cpu/vector_math.h"

namespace meshwright {
namespace {

// Loops take so many elements at a time, padding included, so that no result depends on where its element lies.
constexpr int64_t kLanes = 16;
constexpr int64_t kStride = 4 * kLanes;  // One round of an unrolled loop.
constexpr int64_t kTile = Pointwise::kTile;
constexpr int64_t kAhead = 2 * kTile;  // What a conversion fetches.

// The compiler vectorises no load of a bool.
template <class Visit>
void with_numeric_format(DType dtype, Visit visit) {
  with_format(dtype == DType::kBool ? DType::kUInt8 : dtype, visit);
}

// In the same order for any width of vector, wherever tiles end, and in machine code.
class RowSum {
 public:
  template <class Real>
  void add(const Real* terms, int64_t count) {
    const Real* end = terms + count;
    while (terms < end && added_ % kLanes != 0) lanes_[added_++ % kLanes] += *terms++;
    std::array<double, kLanes> lanes = lanes_;
    for (; end - terms >= kLanes; terms += kLanes) {
#pragma omp simd
      for (int64_t lane = 0; lane < kLanes; ++lane) lanes[lane] += terms[lane];
    }
    lanes_ = lanes;
    while (terms < end) lanes_[added_++ % kLanes] += *terms++;
  }

  void add_copies(double term, int64_t count) {
    while (count-- > 0) lanes_[added_++ % kLanes] += term;
  }

  double total() && {
    for (int64_t half = kLanes / 2; half > 0; half /= 2) {
      for (int64_t lane = 0; lane < half; ++lane) lanes_[lane] += lanes_[lane + half];
    }
    return lanes_[0];
  }

 private:
  std::array<double, kLanes> lanes_{};
  size_t added_ = 0;
};

template <class Real>
class Machine {
 public:
  Machine(const Pointwise::Program& program, const Walk& operands)
      : program_(program),
        operands_(operands),
        slots_(program.slots),
        index_(operands.shape.size()),
        sources_(operands.inputs.size()),
        row_sums_(operands.sums.size()) {
    thread_local std::vector<Line> lines;
    lines.resize(
        std::max<size_t>(lines.size(), ((program.tiles + sources_.size()) * kTile + program.slots * kStride) / kLanes));
    Real* next = lines.data()->lanes.data();
    for (int number = 0; number < program.slots; ++number) {
      const bool is_tile = number < program.tiles;
      slots_[number] = {next, next, is_tile ? kStride : 0};
      next += is_tile ? kTile : kStride;
    }
    const int64_t row = operands.shape.back();
    const int64_t period = std::lcm(row, kLanes);
    for (size_t number = 0; number < sources_.size(); ++number, next += kTile) {
      const std::span strides(operands.inputs[number].strides);
      const bool repeats = std::ranges::count(strides.first(strides.size() - 1), 0) + 1 == std::ssize(strides);
      sources_[number].is_dense = is_dense(strides);
      if (repeats && !sources_[number].is_dense && period <= kTile) {
        sources_[number].pattern = next;
        tile_ = kTile / period * period;
      } else if (!sources_[number].is_dense && strides.back() == 1 && period == row && row > kTile) {
        const int64_t parts = (row + kTile - 1) / kTile;
        tile_ = (row / kLanes + parts - 1) / parts * kLanes;
        keeps_to_rows_ = true;
      }
    }
  }

  void run(int64_t begin, int64_t end) {
    count_ = kStride;
    for (const Pointwise::Loop& loop : program_.once) compute(loop);
    for (first_ = begin; first_ < end; first_ += count_) {
      count_ = std::min(tile_, end - first_);
      if (keeps_to_rows_) count_ = std::min(count_, operands_.shape.back() - first_ % operands_.shape.back());
      ahead_.clear();
      for (const Walk::Output& output : operands_.outputs) {
        if (is_real(output.dtype)) ahead_.push_back(static_cast<const Real*>(output.data) + first_ + count_);
      }
      for (const Pointwise::Loop& loop : program_.each_tile) compute(loop);
      // Only now, as an output may be the memory of an input.
      auto result = program_.results.begin();
      for (const Walk::Output& output : operands_.outputs) store(slots_[*result++], output);
      for (size_t sum = 0; sum < row_sums_.size(); ++sum) add_up(slots_[*result++], sum, first_ + count_ == end);
    }
  }

 private:
  struct alignas(64) Line {
    std::array<Real, kLanes> lanes{};
  };
  struct Slot {
    Real* own = nullptr;
    const Real* values = nullptr;  // Its own, or an input's.
    int64_t step = 0;
  };

  struct Source {
    bool is_dense = false;
    Real* pattern = nullptr;  // For an input that is the same in every tile, such as a number for each channel.
    bool is_filled = false;
  };

  bool is_dense(std::span<const int64_t> strides) const {
    int64_t inner = 1;
    for (size_t dim = strides.size(); dim-- > 0; inner *= operands_.shape[dim]) {
      if (strides[dim] != inner) return false;
    }
    return true;
  }

  static bool is_real(DType dtype) {
    return dtype == (sizeof(Real) == sizeof(float) ? DType::kFloat32 : DType::kFloat64);
  }

  template <class Function>
  void map(const Pointwise::Loop& loop, Function function) {
    const int arity = loop.arity();
    Slot a = slots_[loop.term.operands[0]];
    Slot b = arity > 1 ? slots_[loop.term.operands[1]] : a;
    Slot c = arity > 2 ? slots_[loop.term.operands[2]] : a;
    Real* out = slots_[loop.result].own;
    slots_[loop.result].values = out;
    const Real* ahead = ahead_.empty() ? out : ahead_.back();
    if (!ahead_.empty()) ahead_.pop_back();
    auto take_lanes = [&](int64_t first) {
      for (size_t line = 0; line < sizeof(Line); line += alignof(Line))
        __builtin_prefetch(reinterpret_cast<const std::byte*>(ahead + first) + line, 0, 2);
#pragma omp simd
      for (int64_t lane = 0; lane < kLanes; ++lane)
        out[first + lane] = function(a.values[first + lane], b.values[first + lane], c.values[first + lane]);
    };
    int64_t left = count_;
    for (; left >= kStride; left -= kStride, out += kStride, ahead += kStride) {
#pragma GCC unroll 4
      for (int64_t first = 0; first < kStride; first += kLanes) take_lanes(first);
      a.values += a.step;
      b.values += b.step;
      c.values += c.step;
    }
    for (int64_t first = 0; first < left; first += kLanes) take_lanes(first);
  }

  template <class Format>
  void round(const Pointwise::Loop& loop) {
    map(loop, [](Real a, Real, Real) -> Real { return Format::load(Format::store(a)); });
  }

  MESHWRIGHT_FOR_EACH_FMA void multiply_add(const Pointwise::Loop& loop) {
    map(loop, [](Real a, Real b, Real c) { return std::fma(a, b, c); });
  }

  // An exponent is known only when the op runs, and is nearly always one of a few.
  void power(const Pointwise::Loop& loop) {
    const Slot& exponents = slots_[loop.term.operands[1]];
    const Real exponent = exponents.step == 0 ? exponents.values[0] : NAN;
    if (exponent == 1) return map(loop, [](Real a, Real, Real) { return a; });
    if (exponent == 2) return map(loop, [](Real a, Real, Real) { return a * a; });
    if (exponent == 3) return map(loop, [](Real a, Real, Real) { return a * a * a; });
    if (exponent == -1) return map(loop, [](Real a, Real, Real) { return 1 / a; });
    if (exponent == -2) return map(loop, [](Real a, Real, Real) { return 1 / (a * a); });
    if (exponent == Real{0.5}) return map(loop, [](Real a, Real, Real) { return std::sqrt(a); });
    if (exponent == Real{-0.5}) return map(loop, [](Real a, Real, Real) { return 1 / std::sqrt(a); });
    map(loop, [](Real a, Real b, Real) { return std::pow(a, b); });
  }

  void compute(const Pointwise::Loop& loop) {
    using Product = Pointwise::Loop::Product;
    if (loop.product == Product::kAdded) return map(loop, [](Real a, Real b, Real c) { return a + b * c; });
    if (loop.product == Product::kSubtracted) return map(loop, [](Real a, Real b, Real c) { return a - b * c; });
    const int first = loop.term.operands[0];
    switch (loop.term.opcode) {
      case Opcode::kInput:
        return load(operands_.inputs[first], sources_[first], slots_[loop.result]);
      case Opcode::kNumber:
        return std::fill(slots_[loop.result].own, slots_[loop.result].own + kStride, operands_.numbers[first]);
      case Opcode::kRound:
        if (static_cast<DType>(loop.term.operands[1]) == DType::kBFloat16)
          return map(loop, [](Real a, Real, Real) -> Real { return bfloat16::rounded(a); });
        if (static_cast<DType>(loop.term.operands[1]) == DType::kFloat16) return round<Float16>(loop);
        return round<Plain<Real>>(loop);
      case Opcode::kNegate:
        return map(loop, [](Real a, Real, Real) { return -a; });
      case Opcode::kAbs:
        return map(loop, [](Real a, Real, Real) { return std::abs(a); });
      case Opcode::kSqrt:
        return map(loop, [](Real a, Real, Real) { return std::sqrt(a); });
      case Opcode::kExp:
        return map(loop, [](Real a, Real, Real) { return std::exp(a); });
      case Opcode::kLog:
        return map(loop, [](Real a, Real, Real) { return std::log(a); });
      case Opcode::kTanh:
        return map(loop, [](Real a, Real, Real) { return std::tanh(a); });
      case Opcode::kErf:
        return map(loop, [](Real a, Real, Real) { return std::erf(a); });
      case Opcode::kAdd:
        return map(loop, [](Real a, Real b, Real) { return a + b; });
      case Opcode::kSubtract:
        return map(loop, [](Real a, Real b, Real) { return a - b; });
      case Opcode::kMultiply:
        return map(loop, [](Real a, Real b, Real) { return a * b; });
      case Opcode::kDivide:
        return map(loop, [](Real a, Real b, Real) { return a / b; });
      case Opcode::kPower:
        return power(loop);
      case Opcode::kMaximum:
        return map(loop, [](Real a, Real b, Real) { return a >= b || std::isnan(a) ? a : b; });
      case Opcode::kMinimum:
        return map(loop, [](Real a, Real b, Real) { return a <= b || std::isnan(a) ? a : b; });
      case Opcode::kLess:
        return map(loop, [](Real a, Real b, Real) -> Real { return a < b ? 1 : 0; });
      case Opcode::kLessOrEqual:
        return map(loop, [](Real a, Real b, Real) -> Real { return a <= b ? 1 : 0; });
      case Opcode::kEqual:
        return map(loop, [](Real a, Real b, Real) -> Real { return a == b ? 1 : 0; });
      case Opcode::kMultiplyAdd:
        return multiply_add(loop);
      case Opcode::kSelect:
        return map(loop, [](Real a, Real b, Real c) { return a != 0 ? b : c; });
    }
  }

  // The offset of the tile's first element. Its position goes into `index_`.
  int64_t seek(const Ints& strides) {
    const Shape& shape = operands_.shape;
    int64_t offset = 0;
    int64_t rest = first_;
    for (size_t dim = shape.size() - 1; dim > 0; --dim) {
      // Some processors take four times as long to divide 64 bits.
      const int64_t outer = (rest | shape[dim]) >> 32 == 0
                                ? static_cast<uint32_t>(rest) / static_cast<uint32_t>(shape[dim])
                                : rest / shape[dim];
      offset += (index_[dim] = rest - outer * shape[dim]) * strides[dim];
      rest = outer;
    }
    return offset + (index_[0] = rest) * strides[0];
  }

  // After a seek, gives each of the tile's rows: its offset, its start in the tile, and its length.
  template <class Visit>
  void for_each_row(const Ints& strides, int64_t offset, Visit visit) {
    const Shape& shape = operands_.shape;
    const size_t last = shape.size() - 1;
    for (int64_t done = 0; done < count_;) {
      const int64_t length = std::min(count_ - done, shape[last] - index_[last]);
      visit(offset, done, length);
      done += length;
      index_[last] += length;
      offset += length * strides[last];
      for (size_t dim = last; dim > 0 && index_[dim] == shape[dim]; --dim) {
        offset += strides[dim - 1] - shape[dim] * strides[dim];
        index_[dim] = 0;
        ++index_[dim - 1];
      }
    }
  }

  // Reads the input where it lies if it can, and otherwise gathers the tile row by row.
  void load(const Walk::Input& input, Source& source, Slot& slot) {
    slot.values = source.pattern;
    if (source.is_filled) return;
    if constexpr (std::is_same_v<Real, float>) {
      if (input.dtype == DType::kBFloat16 && source.is_dense) {
        slot.values = slot.own;
        return bfloat16::widen(static_cast<const uint16_t*>(input.data) + first_, slot.own, count_, kAhead);
      }
    }
    const int64_t stride = input.strides.back();
    const bool is_usable = is_real(input.dtype) && stride == 1 && count_ % kLanes == 0;
    const int64_t start = is_usable && source.is_dense ? first_ : seek(input.strides);
    source.is_filled = source.pattern != nullptr;
    if (is_usable && !source.is_filled && (source.is_dense || index_.back() + count_ <= operands_.shape.back())) {
      slot.values = static_cast<const Real*>(input.data) + start;
      if (input.strides[0] != 0) ahead_.push_back(slot.values + count_);
      return;
    }
    Real* tile = source.is_filled ? source.pattern : slot.own;
    slot.values = tile;
    with_numeric_format(input.dtype, [&]<class Format>(Format) {
      for_each_row(input.strides, start, [&](int64_t offset, int64_t done, int64_t length) {
        const auto* from = static_cast<const typename Format::Stored*>(input.data) + offset;
        Real* to = tile + done;
        if (stride == 1) {
#pragma omp simd
          for (int64_t i = 0; i < length; ++i) to[i] = Format::load(from[i]);
        } else if (stride == 0) {
          const Real value = Format::load(*from);
#pragma omp simd
          for (int64_t i = 0; i < length; ++i) to[i] = value;
        } else {
          for (int64_t i = 0; i < length; ++i) to[i] = Format::load(from[i * stride]);
        }
      });
    });
  }

  void add_up(const Slot& slot, size_t sum, bool is_last) {
    const Ints& strides = operands_.sum_strides;
    const int64_t stride = strides.back();
    const int64_t row = operands_.shape.back();
    for_each_row(strides, seek(strides), [&](int64_t offset, int64_t done, int64_t length) {
      const Real* from = slot.values + done;
      double* to = operands_.sums[sum] + offset;
      if (stride == 0 && row >= kLanes) {
        RowSum& lanes = row_sums_[sum];
        slot.step == 0 ? lanes.add_copies(*slot.values, length) : lanes.add(from, length);
        if (is_last || index_.back() + length == row) *to += std::exchange(lanes, {}).total();
      } else if (slot.step != 0 && stride == 1) {
#pragma omp simd
        for (int64_t i = 0; i < length; ++i) to[i] += from[i];
      } else {
        for (int64_t i = 0; i < length; ++i) to[i * stride] += slot.step == 0 ? *slot.values : from[i];
      }
    });
  }

  void store(const Slot& slot, const Walk::Output& output) const {
    if constexpr (std::is_same_v<Real, float>) {
      if (output.dtype == DType::kBFloat16 && slot.step != 0)
        return bfloat16::narrow(slot.values, static_cast<uint16_t*>(output.data) + first_, count_, kAhead);
    }
    with_numeric_format(output.dtype, [&]<class Format>(Format) {
      auto* to = static_cast<typename Format::Stored*>(output.data) + first_;
      const Real* from = slot.values;
      const int64_t count = count_;
      if (slot.step == 0) return std::fill(to, to + count, Format::store(*from));
#pragma omp simd
      for (int64_t i = 0; i < count; ++i) to[i] = Format::store(from[i]);
    });
  }

  const Pointwise::Program& program_;
  const Walk& operands_;
  std::vector<Slot> slots_;
  Ints index_;
  std::vector<Source> sources_;  // By input.
  std::vector<RowSum> row_sums_;
  // Tiles are cut so that patterns repeat, or so that rows can be read where they lie.
  int64_t tile_ = kTile;
  bool keeps_to_rows_ = false;
  // The operands' next tiles. Memory would idle while a tile is computed, so each loop fetches one of them.
  std::vector<const Real*> ahead_;
  int64_t first_ = 0;
  int64_t count_ = 0;
};

MESHWRIGHT_FOR_EACH_WIDTH void run_single(Machine<float>& machine, int64_t begin, int64_t end) {
  machine.run(begin, end);
}
MESHWRIGHT_FOR_EACH_WIDTH void run_double(Machine<double>& machine, int64_t begin, int64_t end) {
  machine.run(begin, end);
}

}  // namespace

void Pointwise::interpret(const Walk& operands, int64_t begin, int64_t end) const {
  if (precision_ == DType::kFloat64) {
    Machine<double> machine(program_, operands);
    return run_double(machine, begin, end);
  }
  Machine<float> machine(program_, operands);
  run_single(machine, begin, end);
}

}  // namespace meshwright
