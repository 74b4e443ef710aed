#pragma once

#include "ops/definition.h"

// Ops that rearrange elements, or hand them on. Like all of Meshwright's own, none takes its result's size as an
// argument: a worker reads that from the result's buffer, so that the same op serves for any piece.
namespace meshwright::ops {

// (x)
struct Reshape : View {
  static constexpr const char* kName = "meshwright::reshape";
};

// (x, order)
struct Permute : View {
  static constexpr const char* kName = "meshwright::permute";
  const Ints& order() const { return op.arg<Ints>(1); }
};

// (x): repeats dimensions of size 1.
struct Expand : View {
  static constexpr const char* kName = "meshwright::expand";
};

// (x, dim, start, step)
struct Slice : View {
  static constexpr const char* kName = "meshwright::slice";
  int64_t dim() const { return op.arg<int64_t>(op.inputs.size()); }
  int64_t start() const { return op.arg<int64_t>(op.inputs.size() + 1); }
  int64_t step() const { return op.arg<int64_t>(op.inputs.size() + 2); }
};

// (x, part, dim, start, step): x with that slice replaced.
struct SliceScatter : View {
  static constexpr const char* kName = "meshwright::slice_scatter";
  Slice slice() const { return {{op}}; }
};

// (parts, dim)
struct Cat : View {
  static constexpr const char* kName = "aten::cat";
  int64_t dim(size_t rank) const { return dims_of(op.args.at(1), rank).at(0); }
};

// (x, part, dim): both joined. It counts as a view of x, an input of the plan that a worker stores with room to grow.
struct Append : View {
  static constexpr const char* kName = "meshwright::append";
  int64_t dim() const { return op.arg<int64_t>(2); }
};

// (flat, strides, offset): a view that is no combination of the above, such as overlapping windows.
struct Strided : View {
  static constexpr const char* kName = "meshwright::strided";
  const Ints& strides() const { return op.arg<Ints>(op.inputs.size()); }
  int64_t offset() const { return op.arg<int64_t>(op.inputs.size() + 1); }
};

// (flat, part, strides, offset): flat with that view replaced.
struct StridedScatter : View {
  static constexpr const char* kName = "meshwright::strided_scatter";
  Strided view() const { return {{op}}; }
};

// (flat): the same bytes as another type.
struct Bitcast : View {
  static constexpr const char* kName = "meshwright::bitcast";
};

// (x): converts the element type.
struct Cast : View {
  static constexpr const char* kName = "meshwright::cast";
};

// (x): x in memory of its own.
struct Copy : View {
  static constexpr const char* kName = "meshwright::copy";
};

// (x, states): x, which must lie so on each mesh axis: split along that dimension, or for -1 broadcast.
struct Pin : View {
  static constexpr const char* kName = "meshwright::pin";
  const Ints& states() const { return op.arg<Ints>(1); }
};

// (x?): a value on its way into or out of a segment. Only the planner sees it.
struct Port : View {
  static constexpr const char* kName = "meshwright::port";
};

// Whether a view's result may leave out or repeat elements.
inline bool shows_part(const Op& op) { return is<Slice>(op) || is<Expand>(op) || is<Append>(op); }

}  // namespace meshwright::ops
