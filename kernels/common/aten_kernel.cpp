#include <ATen/ScalarOps.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/bmm.h>
#include <ATen/ops/mm.h>
#include <torch/library.h>

#include "base/overloaded.h"
#include "kernels/common/allocator.h"
#include "kernels/common/table.h"
#include "ops/definition.h"

namespace meshwright {
namespace {

// A tensor's strides on a worker are not those that the script saw, and some kernels count on the script having made
// it contiguous. So inputs are made contiguous, except for ops that are known not to care.
bool takes_any_strides(const c10::OperatorHandle& handle, const Op& op) {
  return handle.hasTag(at::Tag::pointwise) || has(op, Trait::kAnyStrides);
}

c10::TypePtr without_optional(const c10::TypePtr& type) {
  const auto optional = type->cast<c10::OptionalType>();
  return optional ? optional->getElementType() : type;
}

std::optional<c10::OperatorHandle> find_schema(const std::string& name) {
  const size_t dot = std::min(name.find('.'), name.size());
  return c10::Dispatcher::singleton().findSchema({name.substr(0, dot), name.substr(std::min(dot + 1, name.size()))});
}

class AtenKernel {
 public:
  AtenKernel(const Op& op, const Target& target, Operands operands)
      : op_(op),
        target_(target),
        handle_(find(op.name.text())),
        contiguous_(operands == Operands::kRowMajor && !takes_any_strides(handle_, op) &&
                    !(target.can.keeps_channels_last && definition_of(op).image_input)),
        widens_(!target.can.has_all_ops_in_16_bits && has(op, Trait::kNo16BitsOnCpu)) {
    const auto& formals = handle_.schema().arguments();
    require(formals.size() == op.args.size(), op.name, " takes ", formals.size(),
            " arguments in this worker's PyTorch");
    for (size_t index = 0; index < formals.size(); ++index) {
      const c10::TypePtr type = without_optional(formals[index].type());
      const auto list = type->cast<c10::ListType>();
      const c10::AliasInfo* alias = formals[index].alias_info();
      slots_.push_back({constant(op.args[index], list), alias != nullptr && alias->isWrite(),
                        type->kind() == c10::TypeKind::TensorType,
                        list && list->getElementType()->kind() == c10::TypeKind::OptionalType});
    }
  }

  Tensors operator()(Tensors& inputs, Scalars scalars) const {
    Tensors results;
    auto next = inputs.begin();
    auto take = [&](const Slot& slot) {
      at::Tensor tensor = std::move(*next++);
      if (!tensor.defined()) return tensor;
      if (widens_ && at::isReducedFloatingType(tensor.scalar_type())) tensor = tensor.to(at::kFloat);
      if (contiguous_) tensor = slot.written ? tensor.contiguous() : row_major(tensor);
      // NOLINTNEXTLINE(performance-move-const-arg): `writable` takes it over.
      return slot.written ? results.emplace_back(writable(std::move(tensor))) : tensor;
    };
    torch::jit::Stack stack;
    stack.reserve(slots_.size());
    for (size_t index = 0; index < slots_.size(); ++index) {
      const Slot& slot = slots_[index];
      const Arg& arg = op_.args[index];
      if (std::holds_alternative<TensorArg>(arg)) {
        at::Tensor tensor = take(slot);
        stack.push_back(tensor.defined() ? c10::IValue(std::move(tensor)) : absent(index));
      } else if (const auto* list = std::get_if<TensorListArg>(&arg)) {
        Tensors items;
        for (int item = 0; item < list->count; ++item) items.push_back(take(slot));
        stack.push_back(slot.optional_items ? optional_list(items) : c10::IValue(items));
      } else if (slot.is_tensor) {
        stack.emplace_back(at::native::wrapped_scalar_tensor(scalar_of(arg, scalars)));
      } else {
        stack.push_back(std::holds_alternative<ScalarInput>(arg) ? c10::IValue(scalar_of(arg, scalars))
                                                                 : slot.constant);
      }
    }
    if (op_.seed_slot >= 0) target_.seed(std::get<int64_t>(scalars[op_.seed_slot]));

    handle_.callBoxed(stack);

    for (size_t index = 0; index < stack.size(); ++index) {
      if (handle_.schema().returns()[index].alias_info() != nullptr) continue;
      if (stack[index].isTensor()) {
        results.push_back(std::move(stack[index]).toTensor());
      } else if (stack[index].isTensorList()) {
        for (at::Tensor& item : stack[index].toTensorVector()) results.push_back(std::move(item));
      }
    }
    return results;
  }

 private:
  struct Slot {
    c10::IValue constant;
    bool written;
    bool is_tensor;
    bool optional_items;
  };

  static c10::OperatorHandle find(const std::string& name) {
    const auto handle = find_schema(name);
    require(handle.has_value(), "this worker's PyTorch has no op ", name);
    return *handle;
  }

  c10::IValue constant(const Arg& arg, const c10::ListTypePtr& list) const {
    const Overloaded convert{
        [](bool flag) { return c10::IValue(flag); },
        [](int64_t whole) { return c10::IValue(whole); },
        [](double real) { return c10::IValue(real); },
        [](std::complex<double> number) { return c10::IValue(c10::complex<double>(number)); },
        [](const std::string& text) { return c10::IValue(text); },
        [](const std::vector<double>& reals) { return c10::IValue(reals); },
        [&](const Ints& ints) {
          if (!list || list->getElementType()->kind() != c10::TypeKind::BoolType) return c10::IValue(ints);
          c10::List<bool> flags;
          for (const int64_t flag : ints) flags.push_back(flag != 0);
          return c10::IValue(flags);
        },
        [&](DeviceArg) { return c10::IValue(target_.device()); },
        [](const auto&) { return c10::IValue(); },
    };
    return std::visit(convert, arg);
  }

  c10::IValue absent(size_t index) const {
    const bool optional = handle_.schema().arguments()[index].type()->kind() == c10::TypeKind::OptionalType;
    return optional ? c10::IValue() : c10::IValue(at::Tensor());
  }

  static c10::IValue optional_list(const Tensors& items) {
    c10::List<std::optional<at::Tensor>> list;
    for (const at::Tensor& item : items) list.push_back(item.defined() ? std::optional(item) : std::nullopt);
    return list;
  }

  const Op& op_;
  const Target& target_;
  c10::OperatorHandle handle_;
  bool contiguous_;
  bool widens_;
  std::vector<Slot> slots_;
};

template <at::Tensor (*multiply)(const at::Tensor&, const at::Tensor&)>
at::Tensor multiply_widened(const at::Tensor& a, const at::Tensor& b, at::ScalarType dtype) {
  auto widen = [dtype](const at::Tensor& operand) {
    const Steering into_scratch;
    return operand.to(dtype);
  };
  return multiply(widen(a), widen(b));
}

// PyTorch has these for GPUs alone.
TORCH_LIBRARY_IMPL(aten, CPU, library) {
  library.impl("mm.dtype", multiply_widened<at::mm>);
  library.impl("bmm.dtype", multiply_widened<at::bmm>);
}

}  // namespace

Kernel aten_kernel(const Op& op, const Target& target, Operands operands) { return AtenKernel(op, target, operands); }

bool has_kernel(const std::string& name, const Target& target) {
  const auto handle = find_schema(name);
  const auto key = target.options(at::kFloat).computeDispatchKey();
  return handle && handle->hasComputedKernelForDispatchKey(key);
}

}  // namespace meshwright
