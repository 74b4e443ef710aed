#include "shim/recorder/tape/views.h"

#include <algorithm>
#include <numeric>
#include <optional>
#include "ops/layouts.h"
#include "ops/sources.h"
#include "shim/recorder/tape/slice_log.h"

namespace meshwright {
namespace {

bool moves(const Geometry& geometry, size_t dim) { return geometry.sizes[dim] > 1 && geometry.strides[dim] > 0; }

// The dimensions from the longest stride to the shortest. Those along which nothing moves keep their places.
Ints memory_order(const Geometry& geometry) {
  Ints order(geometry.sizes.size());
  std::iota(order.begin(), order.end(), 0);
  Ints moving = order;
  std::erase_if(moving, [&](int64_t dim) { return !moves(geometry, dim); });
  std::ranges::stable_sort(moving, std::greater(), [&](int64_t dim) { return geometry.strides[dim]; });
  auto next = moving.begin();
  for (int64_t& dim : order) {
    if (moves(geometry, dim)) dim = *next++;
  }
  return order;
}

Ints inverse(const Ints& order) {
  Ints undo(order.size());
  for (int64_t place = 0; place < std::ssize(order); ++place) undo[order[place]] = place;
  return undo;
}

struct Stride {
  int64_t size;
  int64_t step;
};

// The moving dimensions in memory order, with neighbours that continue one another merged.
std::vector<Stride> merged_strides(const Geometry& geometry) {
  std::vector<Stride> merged;
  for (const int64_t dim : memory_order(geometry)) {
    if (!moves(geometry, dim)) continue;
    const Stride next{geometry.sizes[dim], geometry.strides[dim]};
    if (!merged.empty() && merged.back().step == next.size * next.step) {
      merged.back() = {merged.back().size * next.size, next.step};
    } else {
      merged.push_back(next);
    }
  }
  return merged;
}

// A shape for the storage in which a view is a slice of each dimension.
struct Grid {
  struct Cut {
    int64_t start;
    int64_t length;
    int64_t step;
  };
  Shape shape;
  std::vector<Cut> cuts;

  // `place` is the distance between its elements in the storage.
  bool add(int64_t extent, Cut cut, int64_t place, const Shape& storage, SliceLog* log) {
    if (cut.start + (cut.length - 1) * cut.step >= extent) return false;
    // A slice of whole blocks, such as Q from QKV, shows the block as a dimension, which can then be split.
    int64_t block = cut.step == 1 ? std::gcd(std::gcd(cut.start, cut.length), extent) : 1;
    if (log != nullptr && block < extent) {
      int64_t own = 1;
      for (size_t dims = 1; dims <= storage.size(); ++dims) {
        const int64_t inner = product(std::span(storage).last(dims));
        if (inner % place == 0 && block % (inner / place) == 0) own = inner / place;
      }
      block = log->choose_block({extent, cut.start, cut.length}, block, own);
    }
    if (block < extent) {
      shape.push_back(extent / block);
      cuts.push_back({cut.start / block, cut.length / block, cut.step});
    }
    if (block > 1) {
      shape.push_back(block);
      cuts.push_back({0, block, 1});
    }
    return true;
  }

  // Takes apart the dimensions that are not cut, where the storage's own end.
  void divide_as(const Shape& storage) {
    for (size_t own = 1; own < storage.size(); ++own) {
      const int64_t before = product(std::span(storage).first(own));
      int64_t outer = 1;
      size_t dim = 0;
      while (dim < shape.size() && outer * shape[dim] <= before) outer *= shape[dim++];
      const int64_t size = before / outer;
      if (size == 1 || before % outer != 0 || shape[dim] % size != 0 || cuts[dim].length != shape[dim]) continue;
      cuts[dim] = {0, shape[dim] /= size, 1};
      shape.insert(shape.begin() + static_cast<ptrdiff_t>(dim), size);
      cuts.insert(cuts.begin() + static_cast<ptrdiff_t>(dim), {0, size, 1});
    }
  }
};

std::optional<Grid> find_grid(const Shape& storage, const Geometry& view, SliceLog* log) {
  Grid grid;
  int64_t outer = product(storage);  // The stride of the last dimension added.
  for (const Stride& stride : merged_strides(view)) {
    const int64_t place = std::gcd(stride.step, outer);
    if (!grid.add(outer / place, {view.offset % outer / place, stride.size, stride.step / place}, place, storage, log))
      return std::nullopt;
    outer = place;
  }
  grid.add(outer, {view.offset % outer, 1, 1}, 1, storage, nullptr);
  // A plan may keep images channels-last, and would have to copy them to merge the channels with another dimension.
  if (storage.size() == 4 && !std::ranges::equal(grid.cuts, grid.shape, {}, &Grid::Cut::length))
    grid.divide_as(storage);
  return grid;
}

ValueId flatten(GraphBuilder& builder, ValueId value) {
  return builder.reshape(value, {builder.type(value).elements()});
}

ValueId bitcast(GraphBuilder& builder, ValueId value, DType dtype) {
  const TensorType type{dtype, {builder.type(value).bytes() / item_size(dtype)}};
  return builder.emit(ops::Bitcast::kName, {TensorArg{}}, {flatten(builder, value)}, type);
}

// The storage in memory order, with elements of `dtype`.
ValueId memory_of(GraphBuilder& builder, ValueId value, const Geometry& base, DType dtype) {
  value = builder.permute(value, memory_order(base));
  return dtype == base.dtype ? value : bitcast(builder, value, dtype);
}

ValueId replace_slice(GraphBuilder& builder, ValueId whole, int64_t dim, Grid::Cut cut, ValueId part) {
  if (builder.type(whole) == builder.type(part)) return part;
  return builder.emit(ops::SliceScatter::kName, {TensorArg{}, TensorArg{}, dim, cut.start, cut.step}, {whole, part},
                      builder.type(whole));
}

// The storage in the grid's shape, and then after each of its cuts.
std::vector<ValueId> narrow_down(GraphBuilder& builder, ValueId memory, const Grid& grid) {
  std::vector<ValueId> stages = {builder.reshape(memory, grid.shape)};
  for (int64_t dim = 0; dim < std::ssize(grid.cuts); ++dim) {
    stages.push_back(
        builder.slice(stages.back(), dim, grid.cuts[dim].start, grid.cuts[dim].length, grid.cuts[dim].step));
  }
  return stages;
}

}  // namespace

Geometry Geometry::row_major(const TensorType& type) {
  Geometry geometry{type.dtype, type.shape, Ints(type.shape.size(), 1)};
  for (int dim = type.rank() - 1; dim > 0; --dim) {
    geometry.strides[dim - 1] = geometry.strides[dim] * std::max<int64_t>(type.shape[dim], 1);
  }
  return geometry;
}

ValueId read_view(GraphBuilder& builder, ValueId value, const Geometry& base, const Geometry& view, SliceLog* log) {
  if (view == base) return value;
  if (product(view.sizes) == 0) return builder.emit(ops::Full::kName, {int64_t{0}}, {}, view.type());
  const ValueId memory = memory_of(builder, value, base, view.dtype);
  const std::optional<Grid> grid = find_grid(builder.type(memory).shape, view, log);
  if (!grid) {
    return builder.emit(ops::Strided::kName, {TensorArg{}, view.strides, view.offset}, {flatten(builder, memory)},
                        view.type());
  }
  const Ints order = memory_order(view);
  Shape ordered;
  for (const int64_t dim : order) ordered.push_back(moves(view, dim) ? view.sizes[dim] : 1);
  const ValueId part = builder.reshape(narrow_down(builder, memory, *grid).back(), ordered);
  return builder.expand(builder.permute(part, inverse(order)), view.sizes);
}

ValueId write_view(GraphBuilder& builder, ValueId value, const Geometry& base, const Geometry& view, ValueId part,
                   SliceLog* log) {
  if (product(view.sizes) == 0) return value;
  const ValueId memory = memory_of(builder, value, base, view.dtype);
  if (const std::optional<Grid> grid = find_grid(builder.type(memory).shape, view, log)) {
    const std::vector<ValueId> stages = narrow_down(builder, memory, *grid);
    part = builder.reshape(builder.permute(part, memory_order(view)), builder.type(stages.back()).shape);
    for (int64_t dim = std::ssize(grid->cuts) - 1; dim >= 0; --dim) {
      part = replace_slice(builder, stages[dim], dim, grid->cuts[dim], part);
    }
  } else {
    const ValueId flat = flatten(builder, memory);
    part = builder.emit(ops::StridedScatter::kName, {TensorArg{}, TensorArg{}, view.strides, view.offset}, {flat, part},
                        builder.type(flat));
  }
  const ValueId ordered = memory_of(builder, value, base, base.dtype);
  if (view.dtype != base.dtype) {  // Wider elements may leave a few bytes over at the end.
    part = bitcast(builder, part, base.dtype);
    part = replace_slice(builder, flatten(builder, ordered), 0, {0, builder.type(part).elements(), 1}, part);
  }
  return builder.permute(builder.reshape(part, builder.type(ordered).shape), inverse(memory_order(base)));
}

}  // namespace meshwright
