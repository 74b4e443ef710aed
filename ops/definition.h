#pragma once

#include <functional>
#include <map>
#include <optional>
#include <span>

#include "ir/plan.h"

// All that is known of an op, in one place. Each family's file has its definitions, and its header has typed views of
// their arguments. Other folders ask these, and neither compare names nor count arguments.
namespace meshwright {

class Decomposer;
class FormulaArgs;
class RuleBuilder;
struct Real;

enum class Trait : uint8_t {
  kAnyStrides,           // Its kernel takes operands as they lie, and copies none into order.
  kNoScratch,            // It writes straight into its results.
  kOverwritesInput,      // Its result is its first input with some elements replaced, though its name is not in-place.
  kPassesTerms,          // It only moves or adds elements, and so can do that in any type.
  kWorthMerging,         // Where it is repeated, storing its result costs less than running it again.
  kSpelledBySizes,       // The same line of a script may record other ops for other sizes.
  kLooksUp,              // It touches only the rows of its input that it finds.
  kPositional,           // Its kernel must know which elements of the whole it holds.
  kCrossesMicroBatches,  // It takes a value into or out of a micro-batch.
  kAccumulates,          // It runs in every micro-batch, on its own result of the micro-batch before.
  kRefusesMatrices,      // It throws for a matrix that it cannot handle, where most of linear algebra returns a code.
  kFaultsOnZeros,        // Operands that are all zero may be invalid.
  kNo16BitsOnCpu,        // A GPU has it in 16 bits, so autocast leaves its operands so.
  kConstantNumbers,      // Its numbers decide a shape or a plan, and so are no inputs of the run.
  kMetaKernelIsCudas,    // Its Meta kernel gives auxiliary results the shapes that CUDA's does.
  kMakesCompressedSparse,  // The device has no such tensors.
  kKeepsUniform,           // If all its input's elements are alike, one stands for all.
};

// The rate by which its arithmetic is timed.
enum class Work : uint8_t { kElements, kMatmul, kConvolution, kAttention, kDraws };

// The values that stand for an op's outputs, or nothing if it stays.
using Replacement = std::optional<std::vector<ValueId>>;

// How a pointwise op is spelled in the terms of ops/formula.h.
struct PointwiseFormula {
  enum Kind : uint8_t {
    kArithmetic,  // Its result is real.
    kComparison,  // Its operands are.
    kLogic,       // Its operands and result are flags.
  };
  static constexpr size_t kAnyCount = 0;

  size_t args = kAnyCount;  // Overloads with another count have no formula.
  Real (*spell)(FormulaArgs&) = nullptr;
  Kind kind = kArithmetic;
};

// What a definition is offered to say how its results lie in memory. Results of which it says nothing are row-major.
class ResultOrder {
 public:
  virtual ~ResultOrder() = default;

  virtual const Buffer& buffer_of(BufferId id) = 0;
  // Whether it is an image with its channels innermost, or a slice of one, and the kernels would keep that.
  virtual bool has_channels_innermost(BufferId id) = 0;
  // As the first input of their size does.
  virtual void follow(std::span<const BufferId> inputs, std::span<const BufferId> outputs) = 0;
  // With the dimensions nested as they are under those strides.
  virtual void nest(BufferId output, const Ints& model) = 0;
  // If the kernels can keep that.
  virtual void put_channels_last(std::span<const BufferId> outputs) = 0;
};

// The ends of a view, with the shapes of their largest pieces.
struct ViewEnds {
  const Buffer& source;
  Shape from;
  Ints strides;
  Shape to;
};

struct OpDefinition {
  using ShardingRule = std::function<void(RuleBuilder&)>;
  using Decomposition = std::function<Replacement(Decomposer&, const Op&)>;
  // The key "*" stands for every other overload.
  template <class T>
  using ByOverload = std::map<std::string, T, std::less<>>;

  uint32_t traits = 0;
  ByOverload<ShardingRule> rules;
  ByOverload<Decomposition> decompositions;
  PointwiseFormula formula;
  Work work = Work::kElements;
  double function_values = 0;  // For each element of its largest operand, in evaluations of a function such as tanh.
  int64_t (*scratch)(const Plan&, const Op&) = nullptr;  // An estimate of the bytes that its kernel takes.
  void (*order_results)(const Op&, ResultOrder&) = nullptr;
  std::optional<Ints> (*view_strides)(const Op&, const ViewEnds&) = nullptr;  // Nothing if it has to copy.
  std::optional<size_t> image_input;  // Its kernel keeps channels innermost if this input has them so.

  bool has(Trait trait) const { return (traits >> static_cast<int>(trait) & 1) != 0; }
};

// One definition serves all overloads and their in-place twins. An unknown op gets an empty one.
const OpDefinition& find_definition(const OpName& name);
inline const OpDefinition& definition_of(const OpName& name) {
  const OpDefinition* known = name.definition().load(std::memory_order_acquire);
  return known != nullptr ? *known : find_definition(name);
}
inline const OpDefinition& definition_of(const Op& op) { return definition_of(op.name); }

inline bool has(const Op& op, Trait trait) { return definition_of(op).has(trait); }
inline bool overwrites_first_input(const Op& op) { return op.in_place() || has(op, Trait::kOverwritesInput); }
inline bool draws(const Op& op) { return op.seed_slot >= 0 || definition_of(op).work == Work::kDraws; }

bool is_aten(const OpName& name);
// ATen's or Meshwright's, and so known to be a pure function.
bool is_built_in(const OpName& name);

namespace ops {

// The base of the typed views. Each has a `kName`, or a `matches` for several ops or for one overload.
struct View {
  const Op& op;
};

template <class Typed>
bool is(const Op& op) {
  if constexpr (requires { Typed::matches(op); }) {
    return Typed::matches(op);
  } else {
    static const OpDefinition* const wanted = &definition_of(Typed::kName);
    return &definition_of(op) == wanted;
  }
}

template <class Typed>
std::optional<Typed> as(const Op& op) {
  return is<Typed>(op) ? std::optional(Typed{{op}}) : std::nullopt;
}

}  // namespace ops
}  // namespace meshwright
