#pragma once

#include "ops/graph_builder.h"

// PyTorch describes a view by strides, which mean nothing once a value is split. These functions recover the reshapes,
// slices and permutations behind the strides, so view ops themselves need never be recorded.
namespace meshwright {

class SliceLog;

// How a tensor sees its storage. Strides and offset count elements.
struct Geometry {
  DType dtype = DType::kFloat32;
  Shape sizes;
  Ints strides;
  int64_t offset = 0;

  static Geometry row_major(const TensorType& type);
  TensorType type() const { return {dtype, sizes}; }
  auto operator<=>(const Geometry&) const = default;
};

// `value` is the whole storage, as `base` sees it. The result is what `view` sees.
ValueId read_view(GraphBuilder& builder, ValueId value, const Geometry& base, const Geometry& view,
                  SliceLog* log = nullptr);
// The result is the whole storage, as `base` sees it, after `part` is written through `view`.
ValueId write_view(GraphBuilder& builder, ValueId value, const Geometry& base, const Geometry& view, ValueId part,
                   SliceLog* log = nullptr);

}  // namespace meshwright
