#pragma once

#include <complex>
#include <cstdint>
#include <iosfwd>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "base/error.h"
#include "ir/op_name.h"
#include "ir/pins.h"
#include "ir/tensor_type.h"

namespace meshwright {

using ValueId = int32_t;
// An optional tensor that was not given, or a result that was not asked for.
constexpr ValueId kNoValue = -1;

using Scalar = std::variant<bool, int64_t, double, std::complex<double>>;

// Stands for the op's next input.
struct TensorArg {
  bool operator==(const TensorArg&) const = default;
};
// Stands for the op's next `count` inputs.
struct TensorListArg {
  int count = 0;
  bool operator==(const TensorListArg&) const = default;
};
// A number that is given anew with each run, such as a learning rate.
struct ScalarInput {
  int slot = 0;
  bool operator==(const ScalarInput&) const = default;
};
// The device of whichever worker runs the op.
struct DeviceArg {
  bool operator==(const DeviceArg&) const = default;
};

using Ints = std::vector<int64_t>;
using Arg = std::variant<std::monostate, bool, int64_t, double, std::complex<double>, std::string, Ints,
                         std::vector<double>, TensorArg, TensorListArg, ScalarInput, DeviceArg>;

inline bool is_one(const Arg& arg) { return arg == Arg(int64_t{1}) || arg == Arg(1.0); }
// The dimensions that an argument names, counted from the front. None gives an empty list.
Ints dims_of(const Arg& arg, size_t rank);

// A pure function of its inputs. `aten::` ops take their schema's arguments in order; one that would write to
// tensors yields their new contents instead, ahead of its other results. `meshwright::` ops are explained in ops/.
struct Op {
  OpName name;
  std::vector<Arg> args;
  std::vector<ValueId> inputs;
  std::vector<ValueId> outputs;
  int seed_slot = -1;  // For an ATen op that draws random numbers: the scalar input that seeds it.
  int origin = -1;     // The recorded call that it came from, by which the script's line is found.
  int module = -1;     // Among the graph's modules: the innermost whose forward made it, or whose gradient it computes.
  bool backward = false;  // Autograd recorded it.

  bool in_place() const { return name.in_place(); }
  Op with_arg(size_t index, Arg value) const;

  template <class T>
  const T& arg(size_t index) const {
    const T* found = index < args.size() ? std::get_if<T>(&args[index]) : nullptr;
    if (found == nullptr) fail("argument ", index, " of ", name, " is missing or of the wrong type");
    return *found;
  }

  bool operator==(const Op&) const = default;
};

struct GraphInput {
  enum class Source : uint8_t {
    kUpload,    // Sent by the script for this run, in whatever layout the plan asks for.
    kResident,  // Already on the workers.
  };

  ValueId value = kNoValue;
  Source source = Source::kUpload;
  bool weight = false;
  bool kept = false;   // The script still holds it afterwards. Otherwise it may be overwritten.
  int successor = -1;  // The output that takes its place in the same tensor, and so should end in the same layout.

  bool operator==(const GraphInput&) const = default;
};

struct GraphOutput {
  ValueId value = kNoValue;
  bool weight = false;

  bool operator==(const GraphOutput&) const = default;
};

// An nn.Module of the script's.
struct Module {
  std::string path;                        // As named_modules() spells it. Empty for a root.
  int stage = -1;                          // If it is pinned, itself or by way of a module that holds it.
  std::string pin;                         // Where the stage was set, for messages: job.yaml:9: modules."h.[0-5]".stage
  Recompute recompute = Recompute::kAuto;  // Pinned in the same way.

  auto operator<=>(const Module&) const = default;
};

// One segment of a script, in single-assignment form and in an order in which it can run.
struct Graph {
  std::vector<TensorType> values;
  std::vector<GraphInput> inputs;
  std::vector<Op> ops;
  std::vector<GraphOutput> outputs;
  int scalar_inputs = 0;
  std::vector<Module> modules;

  ValueId add_value(TensorType type);
  bool operator==(const Graph&) const = default;
};

// Throws unless every value is defined once and before its uses, and every op's arguments account for its inputs.
void validate(const Graph& graph);

}  // namespace meshwright
