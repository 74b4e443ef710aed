#include "kernels/cpu/onednn.h"

#include <oneapi/dnnl/dnnl.hpp>
#include <optional>
#include <unordered_map>

#include "ir/strides.h"

namespace meshwright::onednn {
namespace {

using Desc = dnnl::memory::desc;

constexpr size_t kAlignment = 64;
constexpr auto kFloat = dnnl::memory::data_type::f32;

const dnnl::engine& engine() {
  static const dnnl::engine cpu(dnnl::engine::kind::cpu, 0);
  return cpu;
}

Desc row_major(const Shape& shape) { return {shape, kFloat, dense_strides(shape)}; }

// oneDNN knows a layout only if the dimensions of size 1 have its usual strides too.
Desc as_given(const Array& images) {
  Ints channels_last = dense_strides(Shape(images.shape.size(), 2));
  channels_last[1] = 0;
  for (const Ints& usual : {dense_strides(images.shape, channels_last), dense_strides(images.shape)}) {
    if (same_strides(images.shape, images.strides, usual)) return {images.shape, kFloat, usual};
  }
  return {images.shape, kFloat, images.strides};
}

Desc any_layout(const Shape& shape) { return {shape, kFloat, dnnl::memory::format_tag::any}; }

// Version 3 dropped the descriptors that version 2 needs. A backward pass takes its forward twin as a hint.
template <class Kind, class... Hint>
struct Describe {
  template <class... Args>
  static typename Kind::primitive_desc with(const Hint&... hint, const Args&... args) {
    dnnl::primitive_attr attributes;
    attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
#if DNNL_VERSION_MAJOR >= 3
    return {engine(), args..., hint..., attributes, true};
#else
    return {typename Kind::desc(args...), attributes, engine(), hint..., true};
#endif
  }
};

// A primitive, with reorders between the layouts that the caller has and those that it prefers.
class Staged : public Primitive {
 public:
  struct Operand {
    int role;
    Desc given;
  };

  static std::shared_ptr<const Primitive> make(const dnnl::primitive_desc& description,
                                               const std::vector<Operand>& inputs, const Operand& result) {
    if (!description || std::string_view(description.impl_info_str()).starts_with("ref")) return nullptr;
    return std::make_shared<Staged>(description, inputs, result);
  }

  Staged(const dnnl::primitive_desc& description, const std::vector<Operand>& inputs, const Operand& result)
      : primitive_(description), scratchpad_(description.scratchpad_desc()), scratch_bytes_(scratchpad_.get_size()) {
    for (const Operand& input : inputs) inputs_.push_back(stage(description, input, true));
    result_ = stage(description, result, false);
  }

  size_t scratch_bytes() const override { return scratch_bytes_; }

  void run(std::span<const void* const> inputs, void* result, std::byte* scratch) const override {
    dnnl::stream stream(engine());
    std::unordered_map<int, dnnl::memory> args = {{DNNL_ARG_SCRATCHPAD, {scratchpad_, engine(), scratch}}};
    auto bind = [&](const Stage& stage, const void* data) {
      dnnl::memory given(stage.given, engine(), const_cast<void*>(data));
      args[stage.role] = stage.reorder ? dnnl::memory(stage.preferred, engine(), scratch + stage.offset) : given;
      return given;
    };
    for (size_t index = 0; index < inputs_.size(); ++index) {
      const Stage& stage = inputs_[index];
      dnnl::memory given = bind(stage, inputs[index]);
      if (stage.reorder) stage.reorder->execute(stream, given, args[stage.role]);
    }
    dnnl::memory wanted = bind(result_, result);
    primitive_.execute(stream, args);
    if (result_.reorder) result_.reorder->execute(stream, args[result_.role], wanted);
    stream.wait();
  }

 private:
  struct Stage {
    int role = 0;
    Desc given;
    Desc preferred;
    std::optional<dnnl::reorder> reorder;
    size_t offset = 0;
  };

  Stage stage(const dnnl::primitive_desc& description, const Operand& operand, bool is_input) {
    Stage made{operand.role, operand.given, description.query_md(dnnl::query::exec_arg_md, operand.role)};
    if (made.preferred == made.given) return made;
    made.reorder.emplace(dnnl::reorder::primitive_desc(engine(), is_input ? made.given : made.preferred, engine(),
                                                       is_input ? made.preferred : made.given));
    made.offset = (scratch_bytes_ + kAlignment - 1) / kAlignment * kAlignment;
    scratch_bytes_ = made.offset + made.preferred.get_size();
    return made;
  }

  dnnl::primitive primitive_;
  Desc scratchpad_;
  size_t scratch_bytes_;
  std::vector<Stage> inputs_;
  Stage result_;
};

// oneDNN's GEMM does not pack the operands of a small result, and then walks down their rows as they lie.
bool reads_in_place(const dnnl::primitive_desc& matmul, const Shape& result) {
  constexpr double kLeastPackingShare = 0.0038;  // Its own threshold.
  constexpr int64_t kShortestSide = 64;          // Below this, a copy would cost more than it saves.
  return std::string_view(matmul.impl_info_str()).starts_with("gemm") && result.size() == 2 &&
         std::min(result[0], result[1]) >= kShortestSide &&
         1.0 / static_cast<double>(result[0]) + 1.0 / static_cast<double>(result[1]) >= kLeastPackingShare;
}

// Rows that lie a large power of two apart fall into the same cache sets, which halves the speed of such a walk.
// An odd number of cache lines between them cures that.
Desc staggered(Array matrix, int summed_dim) {
  constexpr int64_t kConflictingStride = 256;
  constexpr int64_t kLine = kAlignment / sizeof(float);
  int64_t& stride = matrix.strides[summed_dim];
  const int64_t lines = (matrix.shape[1 - summed_dim] + kLine - 1) / kLine;
  if (stride % kConflictingStride == 0) stride = (lines | 1) * kLine;
  return {matrix.shape, kFloat, matrix.strides};
}

// With the images in the layouts `x` and `y` while it computes.
std::shared_ptr<const Primitive> convolution_in(const Convolution& problem, const Desc& x, const Desc& y) {
  Array filters = problem.weight;
  if (same_strides(filters.shape, filters.strides, {})) filters.strides = dense_strides(filters.shape);
  if (problem.groups > 1) {
    filters.shape[0] /= problem.groups;
    filters.strides.insert(filters.strides.begin(), filters.strides[0] * filters.shape[0]);
    filters.shape.insert(filters.shape.begin(), problem.groups);
  }
  const Desc given_filters(filters.shape, kFloat, filters.strides);
  Ints gaps = problem.dilation;  // oneDNN counts the holes between taps.
  for (int64_t& gap : gaps) --gap;
  const Desc w = any_layout(filters.shape);
  const Desc bias = problem.bias ? row_major({problem.y.shape[1]}) : Desc();
  constexpr auto kDirect = dnnl::algorithm::convolution_direct;

  using Forward = dnnl::convolution_forward::primitive_desc;
  const Forward forward =
      Describe<dnnl::convolution_forward>::with(dnnl::prop_kind::forward_training, kDirect, x, w, bias, y,
                                                problem.stride, gaps, problem.padding, problem.padding);
  if (!forward) return nullptr;
  dnnl::primitive_desc description = forward;
  std::vector<Staged::Operand> inputs = {{DNNL_ARG_SRC, as_given(problem.x)}, {DNNL_ARG_WEIGHTS, given_filters}};
  Staged::Operand result = {DNNL_ARG_DST, as_given(problem.y)};
  if (problem.bias) inputs.push_back({DNNL_ARG_BIAS, bias});
  if (problem.pass == Convolution::Pass::kInputGrad) {
    description = Describe<dnnl::convolution_backward_data, Forward>::with(forward, kDirect, x, w, y, problem.stride,
                                                                           gaps, problem.padding, problem.padding);
    inputs[0] = {DNNL_ARG_DIFF_DST, result.given};
    result = {DNNL_ARG_DIFF_SRC, as_given(problem.x)};
  } else if (problem.pass == Convolution::Pass::kWeightGrad) {
    description = Describe<dnnl::convolution_backward_weights, Forward>::with(forward, kDirect, x, w, y, problem.stride,
                                                                              gaps, problem.padding, problem.padding);
    inputs = {{DNNL_ARG_DIFF_DST, result.given}, inputs[0]};
    result = {DNNL_ARG_DIFF_WEIGHTS, given_filters};
  }
  // A layout that has no kernel of its own gets one that unfolds the images, which is far slower than a reorder.
  const std::string_view name = description ? description.impl_info_str() : "";
  if (x != any_layout(problem.x.shape) && (name.starts_with("gemm") || name.starts_with("x64:gemm"))) return nullptr;
  return Staged::make(description, inputs, result);
}

}  // namespace

std::shared_ptr<const Primitive> matmul(const Array& a, const Array& b, bool bias) {
  Shape shape = a.shape;
  shape.back() = b.shape.back();
  std::vector<Staged::Operand> inputs = {{DNNL_ARG_SRC, {a.shape, kFloat, a.strides}},
                                         {DNNL_ARG_WEIGHTS, {b.shape, kFloat, b.strides}}};
  if (bias) inputs.push_back({DNNL_ARG_BIAS, row_major({1, shape.back()})});
  auto describe = [&](const Desc& left, const Desc& right) {
    return Describe<dnnl::matmul>::with(left, right, bias ? inputs[2].given : Desc(), row_major(shape));
  };
  auto description = describe(inputs[0].given, inputs[1].given);
  if (description && reads_in_place(description, shape)) description = describe(staggered(a, 1), staggered(b, 0));
  return Staged::make(description, inputs, {DNNL_ARG_DST, row_major(shape)});
}

std::shared_ptr<const Primitive> convolution(const Convolution& problem) {
  const bool channels_last = problem.x.strides[1] == 1 && problem.y.strides[1] == 1;
  const auto in_place = channels_last ? convolution_in(problem, as_given(problem.x), as_given(problem.y)) : nullptr;
  return in_place ? in_place : convolution_in(problem, any_layout(problem.x.shape), any_layout(problem.y.shape));
}

bool has_amx() {
  const auto amx = static_cast<unsigned>(dnnl::cpu_isa::avx512_core_amx);
  return (static_cast<unsigned>(dnnl::get_effective_cpu_isa()) & amx) == amx;
}

std::string version() {
  return concat(dnnl::version()->major, '.', dnnl::version()->minor, '.', dnnl::version()->patch);
}

}  // namespace meshwright::onednn
