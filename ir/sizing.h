#pragma once

#include <array>
#include <optional>
#include <span>

#include "ir/plan.h"

namespace meshwright {

// The whole numbers in a graph or a plan that may depend on a run's sizes, in a fixed order.
class Numbers {
 public:
  Numbers() = default;
  // Without the weights' shapes.
  explicit Numbers(Graph& graph);
  // Without the strides, which only give an order, and without the arena.
  explicit Numbers(Plan& plan);
  Numbers(std::vector<Placement>& inputs, std::vector<Placement>& outputs);

  void add(int64_t& number) { places_.emplace_back(&number); }
  void add(Ints& numbers);
  void add(Layout& layout);
  void add(Op& op);
  void add(Buffer& buffer);
  void add(Instruction& instruction);

  size_t size() const { return places_.size(); }
  void set(size_t place, int64_t value) const;
  Ints values() const;
  // Sets all to zero, and gives what they were. What is left is the outline, which is the same at any sizes.
  Ints take() const;
  void restore(const Ints& values) const;

 private:
  std::vector<std::variant<int64_t*, double*>> places_;
};

// How the Numbers of a graph or a plan follow from the few sizes that each run is given.
struct Sizing {
  // One of the run's sizes, or else `factor` times some earlier formulas, plus another, plus `constant`.
  struct Formula {
    int size = -1;
    int64_t factor = 1;
    std::array<int, 3> times = {-1, -1, -1};
    int plus = -1;
    int64_t constant = 0;
    // A plan holds only in this range. For a graph, it is what has been seen of a dimension.
    int64_t least = INT64_MIN;
    int64_t most = INT64_MAX;

    bool operator==(const Formula&) const = default;
  };
  struct Use {
    size_t place = 0;
    int formula = 0;

    bool operator==(const Use&) const = default;
  };

  std::vector<Formula> formulas;  // None if nothing varies.
  std::vector<Use> uses;          // In the order of their places.

  // By formula. Nothing if one overflows.
  std::optional<Ints> evaluate(const Ints& sizes) const;
  bool covers(const Ints& sizes) const;
  void apply(const Ints& sizes, const Numbers& numbers) const;

  Ints flatten() const;
  // Throws unless that is what `flatten` gives.
  static Sizing parse(std::span<const int64_t> flat);
  bool operator==(const Sizing&) const = default;
};

// Finds formulas for numbers, each of which has been seen in the same three or more samples.
class SizeFit {
 public:
  // How freely a number may be explained.
  enum class Form : uint8_t {
    kProduct,  // A multiple of known ones.
    kGrowing,  // Also with a sum or an offset.
    kAny,      // Also with a negative factor.
  };

  SizeFit() = default;
  // Begins with these formulas, at each sample's sizes.
  SizeFit(const Sizing& known, const std::vector<Ints>& samples);

  // Each gives the formula's index.
  std::optional<int> explain(const Ints& seen, Form form);
  int add_size(const Ints& seen);

  int sizes() const { return sizes_; }
  std::vector<Sizing::Formula> formulas;

 private:
  std::optional<int> try_out(Sizing::Formula formula, const Ints& seen, Form form);

  std::vector<Ints> seen_;  // By formula.
  int sizes_ = 0;
};

// With the splits' sizes left out, by which placements can be compared at any sizes.
std::vector<Placement> outline_of(std::vector<Placement> placements);

// What the samples have at one place. Nothing if they agree.
std::optional<Ints> differences_at(std::span<const Ints> samples, size_t place);

}  // namespace meshwright
