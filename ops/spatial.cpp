// Ops on signals, images and volumes, other than convolutions.
#include <numeric>

#include "ops/registry.h"

namespace meshwright::ops {
namespace {

// The last `dims` dimensions of every operand stay whole.
ShardingRule spatial(int dims) {
  return [=](B& b) {
    Ints whole(dims);
    std::iota(whole.begin(), whole.end(), std::ssize(b.input(0)) - dims);
    b.except(whole);
  };
}

void upsample_backward(B& b) { b.einsum("nc~->nc~").size_arg('n', 2, 0).size_arg('c', 2, 1); }

// The columns hold the window of each channel in turn.
void to_columns(B& b) { b.einsum("nc__->n(cW)_", {{'c', b.input(0).end()[-3]}}); }
void from_columns(B& b) { b.einsum("n(cW)_->nc__", {{'c', b.output().end()[-3]}}); }

// `spec` is written with x, g and y for the input, the grid and the output.
ShardingRule grid_sampler(const char* spec, const std::string& places) {
  return einsum(spell(spec, {{'x', "nc~"}, {'g', "n" + places + "_"}, {'y', "nc" + places}}));
}

void affine_grid(B& b) { b.einsum("n~->n~").size_arg('n', 1, 0); }

}  // namespace

void define_spatial(Registry& op) {
  op("im2col").rule(to_columns);
  op("col2im").rule(from_columns);
  op("grid_sampler_2d").rule(grid_sampler("x,g->y", "hw"));
  op("grid_sampler_3d").rule(grid_sampler("x,g->y", "dhw"));
  op("grid_sampler_2d_backward").rule(grid_sampler("y,x,g->x,g", "hw"));
  op("grid_sampler_3d_backward").rule(grid_sampler("y,x,g->x,g", "dhw"));
  op("affine_grid_generator").rule(affine_grid);

  for (const int dims : {2, 3}) {
    for (const char* pool : {"max_pool%d_with_indices", "avg_pool%d", "_adaptive_avg_pool%d", "adaptive_max_pool%d"}) {
      const std::string name = spell(pool, {{'%', std::to_string(dims)}});
      op(concat(name, ' ', name, "_backward")).rule(spatial(dims));
    }
    op(concat("max_unpool", dims, "d")).rule(spatial(dims));
  }
  op("max_pool2d_with_indices").image_input(0).cost(12);
  op("avg_pool2d").image_input(0).cost(1);
  op("max_pool2d_with_indices_backward avg_pool2d_backward").image_input(1).cost(1);
  op("_adaptive_avg_pool2d").image_input(0);
  op("_adaptive_avg_pool2d_backward").image_input(1);
  op("avg_pool3d avg_pool3d_backward").traits({kNo16BitsOnCpu});

  for (const char* name :
       {"upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d", "upsample_linear1d", "upsample_bilinear2d",
        "upsample_bicubic2d", "upsample_trilinear3d", "_upsample_nearest_exact1d", "_upsample_nearest_exact2d",
        "_upsample_nearest_exact3d", "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"}) {
    op(name).rule(einsum("nc~->nc~"));
    op(concat(name, "_backward")).rule(upsample_backward);
  }
  op("upsample_bilinear2d upsample_bilinear2d_backward upsample_nearest2d upsample_nearest2d_backward").image_input(0);
  op.containing("2d_aa").traits({kNo16BitsOnCpu});

  for (const int dims : {1, 2, 3}) {
    for (const char* mode : {"reflection", "replication"}) {
      const std::string name = concat(mode, "_pad", dims, "d");
      op(concat(name, ' ', name, "_backward")).rule(spatial(dims));
    }
  }
}

}  // namespace meshwright::ops
