// The loops behind Pointwise, compiled once for each width of vector.
#include "ir/elements.h"
#include "kernels/pointwise.h"

// The C library has vector versions of these, but declares them only to code that gives up on infinities.
#ifdef MESHWRIGHT_HAS_VECTOR_MATH
// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {
[[gnu::simd("notinbranch")]] float expf(float) noexcept;
[[gnu::simd("notinbranch")]] float logf(float) noexcept;
[[gnu::simd("notinbranch")]] float tanhf(float) noexcept;
[[gnu::simd("notinbranch")]] float erff(float) noexcept;
[[gnu::simd("notinbranch")]] float powf(float, float) noexcept;
[[gnu::simd("notinbranch")]] double exp(double) noexcept;
[[gnu::simd("notinbranch")]] double log(double) noexcept;
[[gnu::simd("notinbranch")]] double tanh(double) noexcept;
[[gnu::simd("notinbranch")]] double erf(double) noexcept;
[[gnu::simd("notinbranch")]] double pow(double, double) noexcept;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
#endif

#if defined(__x86_64__) && !defined(__clang__)
#define MESHWRIGHT_FOR_EACH_WIDTH [[gnu::flatten, gnu::target_clones("avx512f", "avx2", "default")]]
#else
#define MESHWRIGHT_FOR_EACH_WIDTH [[gnu::flatten]]
#endif

namespace meshwright {
namespace {

// Loops take so many elements at a time, padding included, so that no result depends on where its element lies.
constexpr int64_t kLanes = 16;
constexpr int64_t kTile = Pointwise::kTile;

// The compiler vectorises no load of a bool.
template <class Visit>
void with_numeric_format(DType dtype, Visit visit) {
  with_format(dtype == DType::kBool ? DType::kUInt8 : dtype, visit);
}

template <class Real>
class Machine {
 public:
  Machine(const Pointwise::Program& program, const Pointwise::Operands& operands)
      : program_(program), operands_(operands), slots_(program.slots), index_(operands.shape.size()) {
    thread_local std::vector<Line> lines;
    lines.resize(std::max<size_t>(lines.size(), program.tiles * kTile / kLanes + program.slots));
    Real* next = lines.data()->lanes.data();
    for (int number = 0; number < program.slots; ++number) {
      const bool is_tile = number < program.tiles;
      slots_[number] = {next, next, is_tile ? kLanes : 0};
      next += is_tile ? kTile : kLanes;
    }
  }

  void run(int64_t begin, int64_t end) {
    count_ = kLanes;
    for (const Pointwise::Loop& loop : program_.once) compute(loop);
    for (first_ = begin; first_ < end; first_ += kTile) {
      count_ = std::min(kTile, end - first_);
      ahead_.clear();
      for (const Pointwise::Output& output : operands_.outputs) {
        if (is_real(output.dtype)) ahead_.push_back(static_cast<const Real*>(output.data) + first_ + kTile);
      }
      for (const Pointwise::Loop& loop : program_.each_tile) compute(loop);
      // Only now, as an output may be the memory of an input.
      for (size_t index = 0; index < program_.results.size(); ++index) {
        store(slots_[program_.results[index]], operands_.outputs[index]);
      }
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

  static bool is_real(DType dtype) {
    return dtype == (sizeof(Real) == sizeof(float) ? DType::kFloat32 : DType::kFloat64);
  }

  template <class Function>
  void map(const Pointwise::Loop& loop, Function function) {
    const int arity = loop.product == Pointwise::Loop::Product::kNone ? loop.term.arity() : 3;
    Slot a = slots_[loop.term.operands[0]];
    Slot b = arity > 1 ? slots_[loop.term.operands[1]] : a;
    Slot c = arity > 2 ? slots_[loop.term.operands[2]] : a;
    Real* out = slots_[loop.result].own;
    slots_[loop.result].values = out;
    const Real* ahead = ahead_.empty() ? out : ahead_.back();
    if (!ahead_.empty()) ahead_.pop_back();
    for (const Real* end = out + count_; out < end; out += kLanes, ahead += kLanes) {
      for (size_t line = 0; line < sizeof(Line); line += alignof(Line))
        __builtin_prefetch(ahead + line / sizeof(Real), 0, 2);
#pragma omp simd
      for (int64_t lane = 0; lane < kLanes; ++lane)
        out[lane] = function(a.values[lane], b.values[lane], c.values[lane]);
      a.values += a.step;
      b.values += b.step;
      c.values += c.step;
    }
  }

  template <class Format>
  void round(const Pointwise::Loop& loop) {
    map(loop, [](Real a, Real, Real) -> Real { return Format::load(Format::store(a)); });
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
        return load(operands_.inputs[first], slots_[loop.result]);
      case Opcode::kNumber:
        return std::fill(slots_[loop.result].own, slots_[loop.result].own + kLanes, operands_.numbers[first]);
      case Opcode::kRound:
        if (static_cast<DType>(loop.term.operands[1]) == DType::kBFloat16) return round<BFloat16>(loop);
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
      case Opcode::kSelect:
        return map(loop, [](Real a, Real b, Real c) { return a != 0 ? b : c; });
    }
  }

  // Reads the input where it lies if it can, and otherwise gathers the tile row by row.
  void load(const Pointwise::Input& input, Slot& slot) {
    const Shape& shape = operands_.shape;
    const size_t last = shape.size() - 1;
    const int64_t stride = input.strides[last];
    int64_t offset = 0;
    int64_t rest = first_;
    for (size_t dim = last; dim > 0; rest /= shape[dim--])
      offset += (index_[dim] = rest % shape[dim]) * input.strides[dim];
    offset += (index_[0] = rest) * input.strides[0];

    if (is_real(input.dtype) && stride == 1 && index_[last] + count_ <= shape[last] && count_ % kLanes == 0) {
      slot.values = static_cast<const Real*>(input.data) + offset;
      return ahead_.push_back(slot.values + kTile);
    }
    slot.values = slot.own;
    with_numeric_format(input.dtype, [&]<class Format>(Format) {
      for (int64_t done = 0; done < count_;) {
        const auto* from = static_cast<const typename Format::Stored*>(input.data) + offset;
        const int64_t length = std::min(count_ - done, shape[last] - index_[last]);
        Real* to = slot.own + done;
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
        done += length;
        index_[last] += length;
        offset += length * stride;
        for (size_t dim = last; dim > 0 && index_[dim] == shape[dim]; --dim) {
          offset += input.strides[dim - 1] - shape[dim] * input.strides[dim];
          index_[dim] = 0;
          ++index_[dim - 1];
        }
      }
    });
  }

  void store(const Slot& slot, const Pointwise::Output& output) const {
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
  const Pointwise::Operands& operands_;
  std::vector<Slot> slots_;
  Ints index_;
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

void Pointwise::run(const Operands& operands, int64_t begin, int64_t end) const {
  if (precision_ == DType::kFloat64) {
    Machine<double> machine(program_, operands);
    return run_double(machine, begin, end);
  }
  Machine<float> machine(program_, operands);
  run_single(machine, begin, end);
}

}  // namespace meshwright
