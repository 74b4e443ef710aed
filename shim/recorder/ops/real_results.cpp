#include "shim/recorder/ops/real_results.h"

#include <ATen/ExpandUtils.h>
#include <ATen/native/ConvUtils.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/from_blob.h>

#include <map>

#include "shim/recorder/device/recorder.h"
#include "shim/recorder/device/storage.h"

namespace meshwright {
namespace {

struct Mending {
  const c10::OperatorHandle& op;
  Arguments arguments;
  std::vector<GeometryPtr>& results;

  const at::Tensor& tensor(size_t index) const { return arguments[index].toTensor(); }

  template <class Change>
  void change(size_t result, Change edit) {
    if (!results.at(result)) return;
    Geometry geometry = *results[result];
    edit(geometry);
    results[result] = intern(geometry);
  }
  void set_format(size_t result, at::MemoryFormat format) {
    change(result, [&](Geometry& geometry) {
      geometry.strides = at::empty(geometry.sizes, at::device(at::kMeta), format).strides().vec();
    });
  }
  void set_column_major(size_t result) {
    change(result, [](Geometry& geometry) {
      if (geometry.sizes.size() < 2) return;
      geometry.strides = Geometry::row_major(geometry.type()).strides;
      geometry.strides.back() = std::max<int64_t>(geometry.sizes.end()[-2], 1);
      geometry.strides.end()[-2] = 1;
    });
  }
};

bool is_on_cpus() { return !Recorder::get().has_gpus(); }

// With the tensor's sizes and strides. Nothing may read it.
at::Tensor hollow_cpu_tensor(const at::Tensor& tensor) {
  static std::byte nothing;
  return at::from_blob(&nothing, tensor.sizes(), tensor.strides(), tensor.scalar_type());
}

// The input is at `first`, and the weight follows it. The stride is at `stride`, and the other settings follow it.
at::MemoryFormat convolution_format(const Mending& call, size_t first, size_t stride) {
  const at::Tensor input = hollow_cpu_tensor(call.tensor(first));
  const at::Tensor weight = hollow_cpu_tensor(call.tensor(first + 1));
  if (input.dim() < 4 || input.numel() == 0) return at::MemoryFormat::Contiguous;
  if (!is_on_cpus()) return at::native::cudnn_conv_suggest_memory_format(input, weight);
  auto list = [&](size_t offset) { return call.arguments[stride + offset].toSymIntVector(); };
  const auto backend = at::native::select_conv_backend(input, weight, std::nullopt, list(0), list(1), list(2),
                                                       call.arguments[stride + 3].toBool(), list(4),
                                                       call.arguments[stride + 5].toInt(), {});
  return at::native::_determine_backend_memory_format(input, weight, backend);
}

void convolution_gradients(Mending& call) {
  for (const size_t result : {0, 1}) call.set_format(result, convolution_format(call, 1, 4));
}

void like_input_on_cpus(Mending& call) {
  if (is_on_cpus()) call.set_format(0, call.tensor(0).suggest_memory_format());
}

// A GPU keeps a norm's mean and deviation in single precision, and the CPU in the type of its weights.
void statistics(Mending& call, size_t weight) {
  at::ScalarType dtype = call.tensor(0).scalar_type();
  for (const c10::IValue& parameter : call.arguments.slice(weight, 2)) {
    if (parameter.isTensor() && parameter.toTensor().defined()) dtype = parameter.toTensor().scalar_type();
  }
  for (const size_t result : {1, 2}) {
    if (is_on_cpus()) call.change(result, [&](Geometry& geometry) { geometry.dtype = dtype_of(dtype); });
  }
}

// They are found with their dimension in front.
void unique_slices(Mending& call, size_t argument) {
  if (call.arguments[argument].isNone()) return;
  call.change(0, [&](Geometry& geometry) {
    const at::Tensor result = at::empty(geometry.sizes, at::kMeta);
    const int64_t dim = call.arguments[argument].toInt();
    geometry.strides = result.movedim(dim, 0).contiguous().movedim(0, dim).strides().vec();
  });
}

// A GPU has a bag for each index and a size for each offset, and the places of maxima only if it looks for them.
void bags(Mending& call) {
  constexpr int64_t kMaximum = 2;
  if (is_on_cpus()) return;
  const at::Tensor& indices = call.tensor(1);
  const Shape places = call.arguments[4].toInt() == kMaximum ? call.results.at(0)->sizes : Shape{0};
  const DType dtype = dtype_of(c10::promoteTypes(indices.scalar_type(), call.tensor(2).scalar_type()));
  size_t result = 0;
  for (const Shape& shape : {Shape{indices.numel()}, call.tensor(2).sizes().vec(), places})
    call.results.at(++result) = intern(Geometry::row_major({dtype, shape}));
}

// The order of the result's dimensions depends on the library behind the kernel, which is asked with a tiny signal.
template <bool kToReals>
void fourier_transform(Mending& call) {
  constexpr int64_t kLongest = 3;
  const at::Tensor& input = call.tensor(0);
  if (!is_on_cpus() || input.numel() == 0) return;
  Shape sizes = input.sizes().vec();
  for (int64_t& size : sizes) size = std::min(size, kLongest);
  torch::jit::Stack stack = call.arguments.vec();
  stack[0] = at::empty_strided(sizes, at::infer_dense_strides(sizes, input.strides()), input.scalar_type()).zero_();
  if (kToReals) stack[3] = 2 * sizes[stack[1].toIntVector().back()] - 1;
  call.op.callBoxed(stack);
  call.change(0, [&](Geometry& geometry) {
    geometry.strides = at::infer_dense_strides(geometry.sizes, stack[0].toTensor().strides());
  });
}

}  // namespace

void match_real_kernel(const c10::OperatorHandle& op, Arguments arguments, Call& call) {
  using M = Mending;
  static const std::map<std::string_view, void (*)(M&)> table = {
      {"aten::convolution", [](M& m) { m.set_format(0, convolution_format(m, 0, 3)); }},
      {"aten::convolution_backward", convolution_gradients},
      {"aten::reflection_pad2d", like_input_on_cpus},
      {"aten::reflection_pad3d", like_input_on_cpus},
      {"aten::replication_pad2d", like_input_on_cpus},
      {"aten::replication_pad3d", like_input_on_cpus},
      {"aten::max_unpool2d", like_input_on_cpus},
      {"aten::channel_shuffle", like_input_on_cpus},
      {"aten::native_channel_shuffle", like_input_on_cpus},
      {"aten::native_layer_norm", [](M& m) { statistics(m, 2); }},
      {"aten::native_group_norm", [](M& m) { statistics(m, 1), like_input_on_cpus(m); }},
      {"aten::_embedding_bag", bags},
      {"aten::_embedding_bag_forward_only", bags},
      {"aten::unique_dim", [](M& m) { unique_slices(m, 1); }},
      {"aten::unique_dim_consecutive", [](M& m) { unique_slices(m, 1); }},
      {"aten::unique_consecutive", [](M& m) { unique_slices(m, 3); }},
      {"aten::nonzero_static", [](M& m) { is_on_cpus() ? m.set_format(0, at::MemoryFormat::Contiguous) : void(); }},
      {"aten::_fft_c2c", fourier_transform<false>},
      {"aten::_fft_c2r", fourier_transform<true>},
      {"aten::_fft_r2c", fourier_transform<false>},
      {"aten::_linalg_svd", [](M& m) { is_on_cpus() ? m.set_column_major(2) : void(); }},
      {"aten::linalg_eig", [](M& m) { m.set_column_major(1); }},
      {"aten::linalg_lstsq", [](M& m) { m.set_column_major(0); }},
  };
  const auto entry = table.find(op.operator_name().name);
  if (entry == table.end() || op.schema().is_mutable()) return;
  Mending mending{op, arguments, call.results};
  entry->second(mending);
}

}  // namespace meshwright
