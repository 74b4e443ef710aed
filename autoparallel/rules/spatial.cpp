// Ops on signals, images and volumes.
#include <numeric>

#include "autoparallel/rules/registry.h"
#include "ir/ops.h"

namespace meshwright::rules {
namespace {

// `spec` is written with x, w and y for the input, weight and output. `flags` is the position of `transposed`.
Define convolution(const char* spec, int flags, int weight) {
  return [=](B& b) {
    const bool transposed = b.op().arg<bool>(flags);
    const std::string spelled =
        spell(spec, {{'x', "n(gc)~"}, {'y', "n(go)~"}, {'b', "(go)"}, {'w', transposed ? "(gc)o~" : "(go)c~"}});
    b.einsum(spelled, {{'g', b.op().arg<int64_t>(flags + 2)}}).size_arg('g', flags + 2);

    const bool forward = spec[0] == 'x';
    const Shape& x = b.input(forward ? 0 : 1);
    const Shape& y = forward ? b.output() : b.input(0);
    const Shape& dense = transposed ? x : y;  // The side that has one window for each element.
    b.flops(2 * product(dense) / dense[1] * product(b.input(weight)));
    if (forward) b.addend(2);
  };
}

// The last `dims` dimensions of every operand stay whole.
Define spatial(int dims) {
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
Define grid_sampler(const char* spec, const std::string& places) {
  return einsum(spell(spec, {{'x', "nc~"}, {'g', "n" + places + "_"}, {'y', "nc" + places}}));
}

void affine_grid(B& b) { b.einsum("n~->n~").size_arg('n', 1, 0); }

}  // namespace

void add_spatial(Registry& rules) {
  rules.insert({
      {"aten::convolution", convolution("x,w,b->y", 6, 1)},
      {ops::kConvolutionInputGrad, convolution("y,x,w->x", 7, 2)},
      {ops::kConvolutionWeightGrad, convolution("y,x,w->w", 7, 2)},
      {"aten::im2col", to_columns},
      {"aten::col2im", from_columns},
      {"aten::grid_sampler_2d", grid_sampler("x,g->y", "hw")},
      {"aten::grid_sampler_3d", grid_sampler("x,g->y", "dhw")},
      {"aten::grid_sampler_2d_backward", grid_sampler("y,x,g->x,g", "hw")},
      {"aten::grid_sampler_3d_backward", grid_sampler("y,x,g->x,g", "dhw")},
      {"aten::affine_grid_generator", affine_grid},
  });
  for (const int dims : {2, 3}) {
    for (const char* pool : {"max_pool%d_with_indices", "avg_pool%d", "_adaptive_avg_pool%d", "adaptive_max_pool%d"}) {
      std::string name = concat("aten::", pool);
      name.replace(name.find('%'), 1, std::to_string(dims));
      rules[name] = rules[name + "_backward"] = spatial(dims);
    }
    rules[concat("aten::max_unpool", dims, "d")] = spatial(dims);
  }
  for (const char* name :
       {"upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d", "upsample_linear1d", "upsample_bilinear2d",
        "upsample_bicubic2d", "upsample_trilinear3d", "_upsample_nearest_exact1d", "_upsample_nearest_exact2d",
        "_upsample_nearest_exact3d", "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"}) {
    rules[concat("aten::", name)] = einsum("nc~->nc~");
    rules[concat("aten::", name, "_backward")] = upsample_backward;
  }
  for (const int dims : {1, 2, 3}) {
    for (const char* mode : {"reflection", "replication"}) {
      const std::string name = concat("aten::", mode, "_pad", dims, "d");
      rules[name] = rules[name + "_backward"] = spatial(dims);
    }
  }
}

}  // namespace meshwright::rules
