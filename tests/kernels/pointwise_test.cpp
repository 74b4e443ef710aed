#include "kernels/cpu/pointwise.h"

#include <gtest/gtest.h>

#include <cmath>
#include <deque>
#include <random>

#include "ir/elements.h"
#include "ir/strides.h"
#include "kernels/cpu/routines.h"

namespace meshwright {
namespace {

constexpr int kInputs = 4;
constexpr int kNumbers = 2;
constexpr std::array kTypes = {DType::kFloat32, DType::kFloat32, DType::kBFloat16, DType::kFloat16};

// A random formula, with operands in random types and layouts. The same seed gives the same again.
class Case {
 public:
  explicit Case(int seed) : random_(seed) {
    draw_formula();
    for (int dims = below(3); dims > 0; --dims) walk.shape.push_back(2 + below(5));
    walk.shape.push_back(below(4) == 0 ? 16 * (1 + below(40)) : 16 + below(600));
    const int64_t elements = product(walk.shape);
    for (int input = 0; input < kInputs; ++input) {
      const DType dtype = below(8) == 0 ? DType::kBool : pick(kTypes);
      walk.inputs.push_back({fill(dtype, elements), dtype, repeating_strides()});
    }
    for (int number = 0; number < kNumbers; ++number)
      walk.numbers.push_back(pick(std::array{1.0, 2.0, 3.0, -1.0, -2.0, 0.5, -0.5, 0.1, 1.7}));
    for (const int result : formula.results) {
      const Opcode opcode = formula.terms[result].opcode;
      const DType dtype = opcode >= Opcode::kLess && opcode <= Opcode::kEqual ? DType::kBool : pick(kTypes);
      if (walk.sums.empty() && below(3) > 0) {
        walk.outputs.push_back({fill(dtype, elements), dtype});
      } else {
        walk.sums.push_back(static_cast<double*>(fill(DType::kFloat64, elements)));
      }
    }
    walk.sum_strides = repeating_strides();
    begin = below(2) == 0 ? 0 : below(elements);
    end = below(2) == 0 ? elements : begin + 1 + below(elements - begin);
  }

  // Every operand's elements, with one value for all NaNs.
  std::vector<uint64_t> bits() const {
    std::vector<uint64_t> all;
    for (const auto& [dtype, bytes] : arrays_) {
      with_format(dtype, [&, &bytes = bytes]<class Format>(Format) {
        const auto* stored = reinterpret_cast<const typename Format::Stored*>(bytes.data());
        for (size_t at = 0; at < bytes.size() / sizeof *stored; ++at) {
          const auto value = static_cast<double>(Format::load(stored[at]));
          all.push_back(std::isnan(value) ? 1 : std::bit_cast<uint64_t>(value));
        }
      });
    }
    return all;
  }

  Formula formula;
  Walk walk;
  int64_t begin = 0;
  int64_t end = 0;

 private:
  int below(int64_t bound) { return static_cast<int>(random_() % bound); }
  template <class T, size_t kCount>
  T pick(const std::array<T, kCount>& choices) {
    return choices.at(below(kCount));
  }

  void draw_formula() {
    for (int input = 0; input < kInputs; ++input) formula.terms.push_back({Opcode::kInput, {input}});
    for (int number = 0; number < kNumbers; ++number) formula.terms.push_back({Opcode::kNumber, {number}});
    const int count = 1 + below(12);
    for (int index = 0; index < count; ++index) {
      const auto terms = std::ssize(formula.terms);
      Term term{static_cast<Opcode>(2 + below(static_cast<int>(Opcode::kSelect) - 1))};
      if (below(6) == 0) term.opcode = Opcode::kRound;
      for (int place = 0; place < term.arity(); ++place) term.operands.at(place) = below(terms);
      if (term.opcode == Opcode::kRound) term.operands[1] = static_cast<int>(pick(kTypes));
      if (index + 1 == count || below(3) == 0) formula.results.push_back(static_cast<int>(terms));
      formula.terms.push_back(term);
    }
  }

  Ints repeating_strides() {
    Shape kept = walk.shape;
    for (int64_t& size : kept) size = below(3) == 0 ? 1 : size;
    Ints strides = dense_strides(kept);
    for (size_t dim = 0; dim < kept.size(); ++dim) strides[dim] *= kept[dim] == 1 ? 0 : 1;
    return strides;
  }

  void* fill(DType dtype, int64_t elements) {
    constexpr std::array kOdd = {0.0F, -0.0F, 1e-40F, 1e-6F, 3.4e38F, 65520.0F, 1.00390625F, INFINITY, -INFINITY, NAN};
    const bool has_odd_values = dtype != DType::kFloat64 && below(3) == 0;
    std::vector<std::byte>& bytes = arrays_.emplace_back(dtype, elements * item_size(dtype)).second;
    std::normal_distribution<float> normal;
    with_format(dtype, [&]<class Format>(Format) {
      std::generate_n(reinterpret_cast<typename Format::Stored*>(bytes.data()), elements, [&] {
        if (dtype == DType::kBool) return Format::store(below(2));
        return Format::store(has_odd_values && below(8) == 0 ? pick(kOdd) : normal(random_));
      });
    });
    return bytes.data();
  }

  std::mt19937 random_;
  std::deque<std::pair<DType, std::vector<std::byte>>> arrays_;
};

TEST(Pointwise, MachineCodeGivesTheInterpretersBits) {
  if (!Routine::assemble({}, {})) GTEST_SKIP() << "this processor has no AVX-512";
  for (int seed = 0; seed < 1500; ++seed) {
    const Case assembled(seed);
    const Case interpreted(seed);
    const Pointwise pointwise(assembled.formula);
    ASSERT_TRUE(Routines::of(pointwise.program()).run(assembled.walk, assembled.begin, assembled.end)) << seed;
    pointwise.interpret(interpreted.walk, interpreted.begin, interpreted.end);
    ASSERT_TRUE(assembled.bits() == interpreted.bits()) << seed;
  }
}

TEST(Pointwise, AFormulaWithMoreResultsThanRegistersIsInterpreted) {
  constexpr int kResults = 40;
  std::vector<std::vector<float>> values(kResults + 1, std::vector<float>(100, 1));
  Formula formula{.terms = {{Opcode::kInput}}};
  Walk walk{.shape = {100}, .inputs = {{values[0].data(), DType::kFloat32, {1}}}};
  for (int term = 1; term <= kResults; ++term) {
    formula.terms.push_back({Opcode::kAdd, {0, term - 1}});
    formula.results.push_back(term);
    walk.outputs.push_back({values[term].data()});
  }
  Pointwise(formula).run(walk, 0, 100);
  for (int term = 0; term <= kResults; ++term) EXPECT_EQ(values[term], std::vector<float>(100, term + 1));
}

}  // namespace
}  // namespace meshwright
