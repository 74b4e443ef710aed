// ATen's kernels on the host GPU. Tensors are real CUDA tensors, and ATen's own code allocates them, views them and
// copies them to and from the host. An op that would launch a kernel waits for its stream instead, runs on the CPU,
// and queues the writing of its results.
#include "tests/gpu/host/aten.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <c10/cuda/CUDAStream.h>
#include <torch/library.h>

#include <random>
#include <set>

#include "tests/gpu/host/queues.h"

namespace meshwright::host_gpu {
namespace {

using torch::jit::Stack;

constexpr c10::DispatchKey kKey = c10::DispatchKey::TESTING_ONLY_GenericMode;

bool has_any(std::string_view name, std::initializer_list<const char*> parts) {
  return std::ranges::any_of(parts, [&](const char* part) { return name.find(part) != std::string::npos; });
}

void change_tensors(c10::IValue& value, const std::function<at::Tensor(const at::Tensor&)>& change) {
  if (value.isTensor() && value.toTensor().defined()) value = change(value.toTensor());
  if (!value.isList()) return;
  c10::impl::GenericList list = value.toList().copy();
  for (size_t index = 0; index < list.size(); ++index) {
    c10::IValue item = list.get(index);
    change_tensors(item, change);
    list.set(index, item);
  }
  value = list;
}

// With the gaps between its elements.
void copy_span(const at::Tensor& to, const at::Tensor& from) {
  const size_t bytes = at::detail::computeStorageNbytes(from.sizes(), from.strides(), from.element_size());
  C10_CUDA_CHECK(
      cudaMemcpyAsync(to.data_ptr(), from.data_ptr(), bytes, cudaMemcpyDefault, c10::cuda::getCurrentCUDAStream()));
}

at::Tensor moved(const at::Tensor& tensor, c10::DeviceType device) {
  if (tensor.device().type() == device) return tensor;
  at::Tensor copy = at::empty_strided(tensor.sizes(), tensor.strides(), tensor.options().device(device));
  copy_span(copy, tensor);
  copy._set_conj(tensor.is_conj());
  copy._set_neg(tensor.is_neg());
  return copy;
}

bool launches_nothing(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  static const std::set<std::string_view> names = {"aten::empty",    "aten::empty_strided", "aten::empty_like",
                                                   "aten::resize_",  "aten::set_",          "aten::_to_copy",
                                                   "aten::clone",    "aten::_unsafe_view",  "aten::_local_scalar_dense",
                                                   "aten::is_pinned"};
  const std::string& name = op.operator_name().name;
  if (name == "aten::copy_") return arguments[0].toTensor().device() != arguments[1].toTensor().device();
  const auto& returns = op.schema().returns();
  const bool is_view = !returns.empty() && returns[0].alias_info() != nullptr && !op.schema().is_mutable();
  return names.contains(name) || is_view || op.hasTag(at::Tag::inplace_view) ||
         (op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd) &&
          !op.hasKernelForDispatchKey(c10::DispatchKey::CUDA));
}

// cuDNN's quickest algorithms want a workspace, and ATen passes on to the next after just one kind of error.
void try_workspaces() {
  for (const int64_t bytes : {int64_t{1} << 30, int64_t{24} << 20}) {
    try {
      return void(at::empty(bytes, at::device(at::kCUDA).dtype(at::kByte)));
    } catch (const c10::OutOfMemoryError&) {
      continue;
    }
  }
}

// CUDA's kernel fills all the results that its backward pass may need.
void reshape_bags(const Stack& arguments, Stack& results) {
  constexpr int64_t kMaximum = 2;
  const at::Tensor offsets = arguments[2].toTensor().to(results[2].toTensor().dtype()).contiguous();
  const at::Tensor places = at::arange(arguments[1].toTensor().numel(), offsets.options());
  const at::Tensor bags = at::searchsorted(offsets, places, offsets.scalar_type() == at::kInt, true).sub_(1);
  const at::Tensor counted = arguments[1].toTensor().ne(arguments[8].toInt()).to(offsets.dtype());
  results[1] = bags;
  results[2] = at::zeros_like(offsets).index_add_(0, bags, counted);
  if (arguments[4].toInt() != kMaximum) results[3] = at::empty({0}, offsets.options());
}

void run_on_cpu(const c10::OperatorHandle& op, Stack& stack) {
  const std::string& name = op.operator_name().name;
  if (run_attention(op, stack)) return;
  // A GPU has these in 16 bits, with statistics in single precision. The worker narrows a result that is too wide.
  if (!op.schema().is_mutable() && has_any(name, {"layer_norm", "group_norm", "avg_pool3d", "2d_aa", "index_reduce"})) {
    for (c10::IValue& value : stack) {
      change_tensors(value, [](const at::Tensor& each) {
        return at::isReducedFloatingType(each.scalar_type()) ? each.to(at::kFloat) : each;
      });
    }
  }
  if (op.hasTag(at::Tag::nondeterministic_seeded)) {
    const at::Generator& ours = at::globalContext().defaultGenerator(at::kCUDA);
    at::Generator(at::detail::getDefaultCPUGenerator()).set_current_seed(ours.current_seed() + ours.get_offset());
  }
  const Stack arguments = stack;
  op.callBoxed(stack);
  if (name == "aten::_embedding_bag" || name == "aten::_embedding_bag_forward_only") reshape_bags(arguments, stack);
  if (name == "aten::log_sigmoid_forward") stack[1] = at::empty({0}, stack[0].toTensor().options());
}

// Some of the kernels that add in whatever order their threads come.
bool adds_atomically(const std::string& name) {
  at::Context& context = at::globalContext();
  if (has_any(name, {"grid_sampler_2d_backward", "linear2d_backward", "adaptive_avg_pool2d_backward",
                     "adaptive_max_pool2d_backward"})) {
    context.alertNotDeterministic(name);
    return true;
  }
  if (has_any(name, {"attention_backward"}))
    return !context.deterministicAlgorithms() || context.deterministicAlgorithmsWarnOnly();
  if (name == "aten::convolution_backward" && context.deterministicCuDNN()) return false;
  return has_any(name, {"index_add", "scatter_add", "convolution_backward"}) && !context.deterministicAlgorithms();
}

// By a unit in the last place, and by another in each call.
at::Tensor jitter(const at::Tensor& tensor) {
  static at::Generator random = at::detail::createCPUGenerator(std::random_device()());
  if (tensor.scalar_type() != at::kFloat && tensor.scalar_type() != at::kDouble) return tensor;
  const at::Tensor stays = at::rand(tensor.sizes(), random).lt(0.75).logical_or_(tensor.eq(tensor.round()));
  return tensor.copy_(tensor.where(stays, tensor.nextafter(at::zeros_like(tensor))));
}

void emulate(const c10::OperatorHandle& op, Stack& stack) {
  static std::set<std::string> loaded;
  const c10::impl::ExcludeDispatchKeyGuard natively(kKey);
  const c10::FunctionSchema& schema = op.schema();
  const std::string& name = schema.name();
  TORCH_CHECK_NOT_IMPLEMENTED(op.hasComputedKernelForDispatchKey(c10::DispatchKey::CUDA), "CUDA lacks ", name);
  if (loaded.insert(name).second) finish_all();
  const Stack given = stack;
  for (c10::IValue& value : stack) {
    if (value.isDevice()) value = c10::Device(c10::kCPU);
    change_tensors(value, [&](const at::Tensor& tensor) {
      TORCH_CHECK(tensor.is_cuda() || tensor.dim() == 0 || name == "aten::index" || has_any(name, {"index_put"}),
                  "Expected all tensors to be on the same device");
      TORCH_CHECK(
          !has_any(name, {"_attention"}) || tensor.dim() < 4 || reinterpret_cast<size_t>(tensor.data_ptr()) % 16 == 0,
          "an operand of attention is misaligned");
      return moved(tensor, c10::kCPU);
    });
  }
  Stack copies = stack;
  const bool jitters = adds_atomically(name);
  run_on_cpu(op, stack);
  for (size_t index = 0; index < stack.size(); ++index) {
    if (jitters) change_tensors(stack[index], jitter);
    const c10::AliasInfo* alias = schema.returns()[index].alias_info();
    if (alias == nullptr)
      change_tensors(stack[index], [](const at::Tensor& result) { return moved(result, c10::kCUDA); });
    for (size_t argument = 0; alias != nullptr && argument < given.size(); ++argument) {
      const c10::AliasInfo* own = schema.arguments()[argument].alias_info();
      if (own != nullptr && *own == *alias) stack[index] = given[argument];
    }
  }
  if (has_any(name, {"aten::convolution"})) try_workspaces();
  for (size_t argument = 0; argument < given.size(); ++argument) {
    if (!schema.is_mutable({c10::SchemaArgType::input, argument}) || given[argument].isNone()) continue;
    auto tensors_of = [](const c10::IValue& value) {
      return value.isTensor() ? std::vector{value.toTensor()} : value.toTensorVector();
    };
    const std::vector<at::Tensor> written = tensors_of(copies[argument]);
    for (size_t index = 0; const at::Tensor& target : tensors_of(given[argument])) {
      const at::Tensor& copy = written[index++];
      if (target.sizes() == copy.sizes()) {
        copy_span(target, copy);
      } else {
        copy_span(target.resize_(copy.sizes()), copy.contiguous());
      }
    }
  }
  if (launches_block()) finish(c10::cuda::getCurrentCUDAStream());
}

void intercept(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  const size_t count = op.schema().arguments().size();
  const c10::ArrayRef<c10::IValue> arguments = torch::jit::last(*stack, count);
  auto is_gpu = [](const c10::IValue& value) { return value.isDevice() && value.toDevice().is_cuda(); };
  const bool on_gpu = keys.has_backend(c10::BackendComponent::CUDABit) || std::ranges::any_of(arguments, is_gpu);
  if (!on_gpu || launches_nothing(op, arguments))
    return op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kKey), stack);
  Stack own = torch::jit::pop(*stack, count);
  emulate(op, own);
  stack->insert(stack->end(), own.begin(), own.end());
}

TORCH_LIBRARY_IMPL(_, TESTING_ONLY_GenericMode, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<intercept>());
  c10::impl::tls_set_dispatch_key_included(kKey, true);
}

}  // namespace
}  // namespace meshwright::host_gpu
