#include "kernels/onednn.h"

#include <oneapi/dnnl/dnnl.hpp>
#include <optional>
#include <unordered_map>

namespace meshwright::onednn {
namespace {

using Desc = dnnl::memory::desc;

constexpr size_t kAlignment = 64;
constexpr auto kFloat = dnnl::memory::data_type::f32;

const dnnl::engine& engine() {
  static const dnnl::engine cpu(dnnl::engine::kind::cpu, 0);
  return cpu;
}

Desc row_major(const Shape& shape) {
  Ints strides(shape.size(), 1);
  for (size_t dim = shape.size() - 1; dim > 0; --dim) strides[dim - 1] = strides[dim] * shape[dim];
  return {shape, kFloat, strides};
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
  Shape filters = problem.weight;
  if (problem.groups > 1) {
    filters[0] /= problem.groups;
    filters.insert(filters.begin(), problem.groups);
  }
  Ints gaps = problem.dilation;  // oneDNN counts the holes between taps.
  for (int64_t& gap : gaps) --gap;
  const Desc x = any_layout(problem.x);
  const Desc w = any_layout(filters);
  const Desc y = any_layout(problem.y);
  const Desc bias = problem.bias ? row_major({problem.y[1]}) : Desc();
  constexpr auto kDirect = dnnl::algorithm::convolution_direct;

  using Forward = dnnl::convolution_forward::primitive_desc;
  const Forward forward =
      Describe<dnnl::convolution_forward>::with(dnnl::prop_kind::forward_training, kDirect, x, w, bias, y,
                                                problem.stride, gaps, problem.padding, problem.padding);
  if (!forward) return nullptr;
  if (problem.pass == Convolution::Pass::kForward) {
    std::vector<Staged::Operand> inputs = {{DNNL_ARG_SRC, row_major(problem.x)},
                                           {DNNL_ARG_WEIGHTS, row_major(filters)}};
    if (problem.bias) inputs.push_back({DNNL_ARG_BIAS, bias});
    return Staged::make(forward, inputs, {DNNL_ARG_DST, row_major(problem.y)});
  }
  const Staged::Operand gradient = {DNNL_ARG_DIFF_DST, row_major(problem.y)};
  if (problem.pass == Convolution::Pass::kInputGrad) {
    return Staged::make(Describe<dnnl::convolution_backward_data, Forward>::with(
                            forward, kDirect, x, w, y, problem.stride, gaps, problem.padding, problem.padding),
                        {gradient, {DNNL_ARG_WEIGHTS, row_major(filters)}}, {DNNL_ARG_DIFF_SRC, row_major(problem.x)});
  }
  return Staged::make(Describe<dnnl::convolution_backward_weights, Forward>::with(
                          forward, kDirect, x, w, y, problem.stride, gaps, problem.padding, problem.padding),
                      {gradient, {DNNL_ARG_SRC, row_major(problem.x)}}, {DNNL_ARG_DIFF_WEIGHTS, row_major(filters)});
}

}  // namespace meshwright::onednn
