#include "shim/recorder/ops/inference.h"

#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/zeros.h>

#include "ops/probe.h"
#include "ops/sorting.h"
#include "ops/sources.h"
#include "shim/recorder/device/python.h"
#include "shim/recorder/device/recorder.h"
#include "shim/recorder/device/storage.h"
#include "shim/recorder/ops/real_results.h"
#include "shim/recorder/ops/refusals.h"
#include "shim/recorder/ops/registration.h"

namespace meshwright {
namespace {

using torch::jit::Stack;

constexpr int64_t kLargestZeroed = 1 << 20;

std::optional<Arg> constant_arg(const c10::IValue& value) {
  if (value.isNone() || value.isGenerator()) return Arg();
  if (value.isBool()) return value.toBool();
  if (value.isInt()) return value.toInt();
  if (value.isDouble()) return value.toDouble();
  if (value.isComplexDouble()) return std::complex<double>(value.toComplexDouble());
  if (value.isString()) return value.toStringRef();
  if (value.isIntList()) return value.toIntVector();
  if (value.isDoubleList()) return value.toDoubleVector();
  if (value.isDevice() && value.toDevice().type() == kMesh) return DeviceArg{};
  if (!value.isBoolList()) return std::nullopt;
  Ints flags;
  for (const c10::IValue& flag : value.toListRef()) flags.push_back(flag.toBool() ? 1 : 0);
  return flags;
}

// Fills in the op and its operands. Returns false for an argument that a graph cannot hold.
bool describe_call(const c10::OperatorHandle& op, Arguments arguments, Call& call) {
  const c10::FunctionSchema& schema = op.schema();
  call.op.name = c10::toString(op.operator_name());
  for (size_t index = 0; index < arguments.size(); ++index) {
    const c10::IValue& value = arguments[index];
    const c10::Argument& formal = schema.arguments()[index];
    auto add_operand = [&](const at::Tensor& tensor) {
      Call::Operand& operand = call.operands.emplace_back();
      if (!tensor.defined()) return;
      operand = {cell_of(tensor).base(), intern(geometry_of(tensor)), is_written(formal)};
      operand.replaces = operand.writes && covers_storage(tensor);
      if (operand.writes) at::assert_no_internal_overlap(tensor);
    };
    if (is_scalar_input(schema, index, value)) {
      const std::optional<int64_t> divisor = divisor_of_order(schema, arguments, index);
      call.op.args.push_back(divisor ? Arg(*divisor) : ScalarInput{});
    } else if (value.isNone() && is_optional_tensor(formal)) {
      add_operand(at::Tensor());
      call.op.args.emplace_back(TensorArg{});
    } else if (for_each_tensor(value, add_operand)) {
      call.op.args.push_back(value.isTensor() ? Arg(TensorArg{})
                                              : TensorListArg{static_cast<int>(value.toListRef().size())});
    } else if (const std::optional<Arg> arg = constant_arg(value)) {
      call.op.args.push_back(*arg);
    } else {
      return false;
    }
  }
  if (op.hasTag(at::Tag::nondeterministic_seeded)) call.op.seed_slot = 0;
  call.random = draws(call.op);
  return true;
}

// The op that returns what `op` writes to its `out` arguments.
std::optional<c10::OperatorHandle> functional_twin(const c10::OperatorHandle& op) {
  std::vector<c10::Argument> inputs = op.schema().arguments();
  const size_t outs = std::erase_if(inputs, [](const c10::Argument& formal) { return formal.is_out(); });
  if (outs == 0 || outs != op.schema().returns().size()) return std::nullopt;
  auto same = [](const c10::Argument& a, const c10::Argument& b) { return *a.type() == *b.type(); };
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    if (name.name != op.operator_name().name) continue;
    auto other = c10::Dispatcher::singleton().findSchema(name);
    if (other && !other->schema().is_mutable() && other->schema().returns().size() == outs &&
        std::ranges::equal(inputs, other->schema().arguments(), same) && is_recorded(*other)) {
      return other;
    }
  }
  return std::nullopt;
}

// One call of the op on stand-ins for the mesh tensors.
struct Rehearsal {
  std::vector<at::Tensor> stand_ins;
  Stack results;

  Rehearsal(const c10::OperatorHandle& op, Arguments arguments, c10::DeviceType device) {
    auto stand_in = [&](const at::Tensor& tensor) {
      if (tensor.device().type() != kMesh) return tensor;
      const at::TensorOptions options = at::TensorOptions(tensor.dtype()).device(device);
      if (device == at::kMeta)
        return stand_ins.emplace_back(at::empty_strided(tensor.sizes(), tensor.strides(), options));
      // Indices must be valid, but a large table need not be touched.
      const bool large = tensor.is_floating_point() && tensor.numel() > kLargestZeroed;
      const at::Tensor like = at::empty(tensor.sizes(), options, tensor.suggest_memory_format());
      return stand_ins.emplace_back(large ? like : like.zero_());
    };
    for (const c10::IValue& value : arguments) {
      if (value.isDevice()) {
        results.emplace_back(c10::Device(device));
      } else {
        results.push_back(value.isGenerator() ? c10::IValue() : map_tensors(value, stand_in));
      }
    }
    op.callBoxed(results);
  }
};

// The Meta kernels of products accept factors of different types, which would end the job on a worker.
bool multiplies_mixed_types(const OpName& name, Arguments arguments) {
  const Work work = definition_of(name).work;
  if (work != Work::kMatmul && work != Work::kConvolution) return false;
  return std::ranges::any_of(arguments, [&](const c10::IValue& value) {
    return value.isTensor() && value.toTensor().defined() &&
           value.toTensor().dtype() != arguments[0].toTensor().dtype();
  });
}

// Nothing if only the data can tell. Where the Meta kernel fails, the CPU's is asked with zeros: it either stands in
// for a missing kernel, or words the error as plain PyTorch would.
std::optional<Rehearsal> rehearse(const c10::OperatorHandle& op, Arguments arguments) {
  const OpName name(op.operator_name().name);
  if (definition_of(name).has(Trait::kMetaKernelIsCudas) || multiplies_mixed_types(name, arguments))
    return Rehearsal(op, arguments, at::kCPU);
  try {
    return Rehearsal(op, arguments, at::kMeta);
  } catch (const std::exception& error) {
    dismiss_error(error);
  }
  // Other libraries seldom tag their ops.
  if (!is_aten(name) || op.hasTag(at::Tag::dynamic_output_shape) || op.hasTag(at::Tag::data_dependent_output)) {
    return std::nullopt;
  }
  return Rehearsal(op, arguments, at::kCPU);
}

GeometryPtr result_geometry(const at::Tensor& result) {
  if (!result.defined()) return nullptr;
  check_layout(result.layout());
  Geometry geometry = geometry_of(result);
  geometry.offset = 0;
  if (!result.is_non_overlapping_and_dense())
    geometry.strides = at::infer_dense_strides(result.sizes(), result.strides());
  return intern(geometry);
}

// A backward op may give only the gradients that its last argument asks for, whatever its Meta kernel does.
bool is_masked_out(const c10::FunctionSchema& schema, Arguments arguments, size_t result) {
  const bool masked = !arguments.empty() && schema.arguments().back().name() == "output_mask" &&
                      arguments.back().toListRef().size() == schema.returns().size();
  return masked && !arguments.back().toListRef()[result].toBool();
}

void describe_returns(const c10::FunctionSchema& schema, Arguments arguments, const Stack& results,
                      Inference& inference) {
  for (size_t index = 0; index < results.size(); ++index) {
    Inference::Return& entry = inference.returns.emplace_back();
    if (const c10::AliasInfo* alias = schema.returns()[index].alias_info()) {
      TORCH_CHECK_NOT_IMPLEMENTED(alias->isWrite(), "The mesh device does not support the view ", schema.name(), ".");
      auto aliased = [&](const c10::Argument& formal) { return is_written(formal) && *formal.alias_info() == *alias; };
      entry.alias_of = static_cast<int>(std::ranges::find_if(schema.arguments(), aliased) - schema.arguments().begin());
      continue;
    }
    entry.is_list = results[index].isList();
    const bool has_tensors = for_each_tensor(results[index], [&](const at::Tensor& result) {
      inference.call.results.push_back(is_masked_out(schema, arguments, index) ? nullptr : result_geometry(result));
      ++entry.tensors;
    });
    if (has_tensors) continue;
    if (schema.returns()[index].type()->kind() != c10::TypeKind::TensorType) {
      inference.route = Inference::Route::kHost;  // A number comes from the data, as far as anyone can tell here.
      return;
    }
    inference.call.results.push_back(nullptr);
    entry.tensors = 1;
  }
}

// As histogram is. A PyTorch that was built without CUDA cannot tell.
bool is_for_cpus_alone(const c10::OperatorHandle& op) {
  static const bool knows_cuda =
      c10::Dispatcher::singleton().findSchemaOrThrow("aten::mm", "").hasKernelForDispatchKey(c10::DispatchKey::CUDA);
  return knows_cuda && op.hasKernelForDispatchKey(c10::DispatchKey::CPU) &&
         !op.hasComputedKernelForDispatchKey(c10::DispatchKey::CUDA);
}

// The op must be safe to run twice, and give a fixed number of tensors.
Inference probe_for(const c10::FunctionSchema& schema, Call call) {
  auto is_new_tensor = [](const c10::Argument& result) {
    return result.type()->kind() == c10::TypeKind::TensorType && result.alias_info() == nullptr;
  };
  if (schema.is_mutable() || call.random || !std::ranges::all_of(schema.returns(), is_new_tensor) ||
      !Recorder::get().workers_have(call.op.name.text())) {
    return {Inference::Route::kHost};
  }
  call.op = ops::Probe::of(std::move(call.op));
  call.results = {intern(Geometry::row_major(probe_type(schema.returns().size())))};
  return {Inference::Route::kProbe, std::move(call)};
}

}  // namespace

bool is_scalar_input(const c10::FunctionSchema& schema, size_t index, const c10::IValue& value) {
  if (value.isTensor()) return value.toTensor().unsafeGetTensorImpl()->is_wrapped_number();
  if (!value.isScalar()) return false;
  const c10::Type* type = schema.arguments()[index].type().get();
  if (const auto* optional = type->castRaw<c10::OptionalType>()) type = optional->getElementType().get();
  if (type->kind() != c10::TypeKind::NumberType) return false;
  const OpName name(schema.name());
  return name.in_place() || !definition_of(name).has(Trait::kConstantNumbers);
}

std::optional<int64_t> divisor_of_order(const c10::FunctionSchema& schema, Arguments arguments, size_t index) {
  if (index != ops::FloorDivide::kDivisor || schema.name() != ops::FloorDivide::kName) return std::nullopt;
  const c10::IValue& number = arguments[index];
  const at::Scalar divisor = number.isTensor() ? number.toTensor().item() : number.toScalar();
  const at::Tensor& dividend = arguments[0].toTensor();
  if (!divisor.isIntegral(/*includeBool=*/false) || dividend.device().type() != kMesh) return std::nullopt;
  const ValuePtr& value = cell_of(dividend).value();
  const bool is_order =
      value && value->producer && ops::is<ops::Sort>(value->producer->call->op) && value->id.output == 1;
  return is_order ? std::optional(divisor.toLong()) : std::nullopt;
}

Inference infer(const c10::OperatorHandle& op, Arguments arguments) {
  using Route = Inference::Route;
  Inference inference;
  inference.twin = functional_twin(op);
  if (inference.twin) {
    inference.route = Route::kTwin;
    return inference;
  }
  const bool workers_have_it = is_built_in(op.operator_name().name)
                                   ? !(Recorder::get().has_gpus() && is_for_cpus_alone(op))
                                   : Recorder::get().workers_have(c10::toString(op.operator_name()));
  if (!workers_have_it || !describe_call(op, arguments, inference.call)) return {Route::kHost};
  inference.may_refuse = has(inference.call.op, Trait::kRefusesMatrices);
  const std::optional<Rehearsal> rehearsal = rehearse(op, arguments);
  if (!rehearsal) return probe_for(op.schema(), std::move(inference.call));

  auto stand_in = rehearsal->stand_ins.begin();
  for (size_t index = 0; index < inference.call.operands.size(); ++index) {
    GeometryPtr view = inference.call.operands[index].view;
    if (view == nullptr) continue;
    const at::IntArrayRef sizes = stand_in++->sizes();
    if (sizes.equals(view->sizes)) continue;
    TORCH_CHECK(index > 0 || !inference.call.op.in_place() || product(view->sizes) == 0, "output with shape ",
                at::IntArrayRef(view->sizes), " doesn't match the broadcast shape ", sizes);
    inference.route = Route::kResize;
    inference.resizes.emplace_back(index, sizes.vec());
  }
  describe_returns(op.schema(), arguments, rehearsal->results, inference);
  if (inference.route == Route::kRecord) match_real_kernel(op, arguments, inference.call);
  return inference;
}

Inference infer(const c10::OperatorHandle& op, Arguments arguments, const std::vector<TensorType>& results) {
  Inference inference;
  describe_call(op, arguments, inference.call);
  for (const TensorType& type : results) {
    inference.call.results.push_back(intern(Geometry::row_major(type)));
    inference.returns.push_back({.tensors = 1});
  }
  match_real_kernel(op, arguments, inference.call);
  return inference;
}

}  // namespace meshwright
