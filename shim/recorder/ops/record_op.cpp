#include "shim/recorder/ops/record_op.h"

#include <ATen/native/Resize.h>

#include <iomanip>
#include <span>
#include <unordered_map>

#include "ops/probe.h"
#include "shim/recorder/device/generator.h"
#include "shim/recorder/device/recorder.h"
#include "shim/recorder/device/storage.h"
#include "shim/recorder/device/windows.h"
#include "shim/recorder/ops/host_op.h"
#include "shim/recorder/ops/inference.h"

namespace meshwright {
namespace {

using torch::jit::Stack;

// All the metadata of a call, as bytes.
class Key {
 public:
  Key() { bytes_.reserve(kUsualLength); }

  template <class T>
  void add(const T& plain) {
    bytes_.append(reinterpret_cast<const char*>(&plain), sizeof(T));  // NOLINT(bugprone-sizeof-expression)
  }
  void add_sizes(at::IntArrayRef sizes) {
    add(static_cast<uint8_t>(sizes.size()));
    bytes_.append(reinterpret_cast<const char*>(sizes.data()), sizes.size() * sizeof(int64_t));
  }
  void add_tensor(const at::Tensor& tensor, const GeometryPtr& base) {
    add(base.get());
    const bool is_base = base != nullptr && has_geometry(tensor, *base);
    add(is_base);
    if (is_base) return;
    add(tensor.scalar_type());
    add(tensor.storage_offset());
    add_sizes(tensor.sizes());
    add_sizes(tensor.strides());
  }
  void add_constant(const c10::IValue& value) {
    if (value.isInt()) {
      add('i'), add(value.toInt());
    } else if (value.isDouble()) {
      add('d'), add(value.toDouble());
    } else if (value.isBool()) {
      add(value.toBool() ? 't' : 'f');
    } else if (value.isList()) {
      add('l'), add(value.toListRef().size());
      for (const c10::IValue& item : value.toListRef()) add_constant(item);
    } else if (value.isNone() || value.isGenerator()) {
      add('n');
    } else {
      bytes_ += c10::str('s', std::setprecision(std::numeric_limits<double>::max_digits10), value, '\0');
    }
  }

  const std::string& bytes() const { return bytes_; }

 private:
  static constexpr size_t kUsualLength = 256;
  std::string bytes_;
};

using InferencePtr = std::shared_ptr<const Inference>;

// Keeps two generations, of which the older loses whatever has not been asked for again when the younger is full.
InferencePtr cached(const Key& key, c10::function_ref<Inference()> make) {
  using Generation = std::unordered_map<std::string, InferencePtr>;
  constexpr size_t kGenerationSize = 1 << 15;
  static auto& younger = *new Generation();
  static auto& older = *new Generation();
  static std::mutex mutex;
  std::unique_lock lock(mutex);
  if (const auto found = younger.find(key.bytes()); found != younger.end()) return found->second;
  if (younger.size() >= kGenerationSize) older = std::exchange(younger, {});
  if (auto entry = older.extract(key.bytes())) return younger.insert(std::move(entry)).position->second;
  lock.unlock();  // A Meta kernel may be Python.
  InferencePtr made = std::make_shared<const Inference>(make());
  lock.lock();
  return younger.try_emplace(key.bytes(), std::move(made)).first->second;
}

CallPtr call_of(const InferencePtr& inference) { return {inference, &inference->call}; }

Scalar scalar_from(const c10::IValue& value) {
  const at::Scalar number = value.isTensor() ? value.toTensor().item() : value.toScalar();
  if (number.isBoolean()) return number.toBool();
  if (number.isComplex()) return std::complex<double>(number.toComplexDouble());
  return number.isFloatingPoint() ? Scalar(number.toDouble()) : Scalar(number.toLong());
}

bool is_plain_mesh(const at::Tensor& tensor) {
  if (!tensor.defined()) return true;
  return tensor.device().type() == kMesh && !tensor.is_conj() && !tensor.is_neg() && !may_be_window(tensor);
}

// As on a GPU, a single number or an index may be on the CPU.
c10::IValue bring_to_mesh(const c10::OperatorHandle& op, const c10::IValue& value, const c10::Argument& formal) {
  return map_tensors(value, [&](const at::Tensor& tensor) {
    if (tensor.device().type() == kMesh) {
      const at::Tensor resolved = tensor.resolve_conj().resolve_neg();
      return is_written(formal) ? resolved : cut_window(resolved);
    }
    const bool small = tensor.dim() == 0 || tensor.numel() == 0 || value.isOptionalTensorList();
    TORCH_CHECK(tensor.is_cpu() && small && !is_written(formal),
                "Expected all tensors to be on the same device, but argument '", formal.name(), "' of ",
                op.operator_name().name, " is on ", tensor.device(), " and others are on mesh:0");
    return upload(tensor, tensor.scalar_type());
  });
}

// An op's arguments, sorted into what the cache and the tape need.
struct ReadArguments {
  Key key;
  c10::SmallVector<at::Tensor, 4> operands;
  std::vector<Scalar> scalars;
  std::optional<at::Generator> generator;

  ReadArguments(const c10::OperatorHandle& op, std::span<c10::IValue> arguments) {
    const c10::FunctionSchema& schema = op.schema();
    key.add(&schema);
    key.add(c10::get_default_dtype_as_scalartype());
    for (size_t index = 0; index < arguments.size(); ++index) {
      c10::IValue& value = arguments[index];
      const c10::Argument& formal = schema.arguments()[index];
      bool ready = true;
      if (is_scalar_input(schema, index, value)) {
        if (const auto divisor = divisor_of_order(schema, Arguments(arguments.data(), arguments.size()), index)) {
          key.add('/'), key.add(*divisor);
        } else {
          key.add('$'), key.add(scalars.emplace_back(scalar_from(value)).index());
        }
      } else if (for_each_tensor(value, [&](const at::Tensor& tensor) { ready = ready && is_plain_mesh(tensor); })) {
        if (!ready) value = bring_to_mesh(op, value, formal);
        for_each_tensor(value, [&](const at::Tensor& tensor) { add_operand(tensor); });
        key.add(';');
      } else if (value.isNone() && is_optional_tensor(formal)) {
        add_operand(at::Tensor());
        key.add(';');
      } else {
        key.add_constant(value);
        if (value.isGenerator()) generator = value.toGenerator();
      }
    }
  }

  void add_operand(const at::Tensor& tensor) {
    operands.push_back(tensor);
    key.add(tensor.defined() ? 'T' : 'U');
    if (tensor.defined()) key.add_tensor(tensor, prepare_to_read(tensor).base());
  }

  // A node yields one new value for each written operand, so no two may share a storage.
  bool writes_twice(const Call& call) const {
    for (size_t a = 0; a < operands.size(); ++a) {
      for (size_t b = 0; call.operands[a].writes && b < a; ++b) {
        if (call.operands[b].writes && operands[a].is_alias_of(operands[b])) return true;
      }
    }
    return false;
  }
};

void run_twin(const c10::OperatorHandle& op, const c10::OperatorHandle& twin, Stack& stack) {
  const size_t count = op.schema().returns().size();
  const Stack outs = torch::jit::pop(stack, count);
  record_op(twin, &stack);
  const std::span<c10::IValue> results = std::span(stack).last(count);
  for (size_t index = 0; index < count; ++index) {
    const at::Tensor& out = outs[index].toTensor();
    const at::Tensor& result = results[index].toTensor();
    TORCH_CHECK(c10::canCast(result.scalar_type(), out.scalar_type()), "result type ", result.scalar_type(),
                " can't be cast to the desired output type ", out.scalar_type());
    at::native::resize_output(out, result.sizes());
    results[index] = out.copy_(result);
  }
}

bool has_nan(const std::vector<at::Tensor>& results) {
  const auto filled = std::ranges::find_if(results, [](const at::Tensor& result) { return result.numel() > 0; });
  return filled != results.end() && filled->ne(*filled).any().item<bool>();
}

// Null if the op fails on these operands.
InferencePtr probed(const c10::OperatorHandle& op, Arguments arguments, ReadArguments& reading,
                    const InferencePtr& probe) {
  const Recorder::ReadingShape reading_shape;
  const at::Tensor answer = Recorder::get().record(call_of(probe), reading.operands, reading.scalars, {}).at(0).cpu();
  const std::span<const int64_t> numbers(answer.const_data_ptr<int64_t>(), answer.numel());
  const std::optional<std::vector<TensorType>> types = decode_probe(numbers);
  if (!types) return nullptr;
  for (const int64_t number : numbers) reading.key.add(number);
  return cached(reading.key, [&] { return infer(op, arguments, *types); });
}

}  // namespace

void record_op(const c10::OperatorHandle& op, Stack* stack) {
  Recorder& recorder = Recorder::get();
  const std::span<c10::IValue> arguments = std::span(*stack).last(op.schema().arguments().size());
  ReadArguments reading(op, arguments);
  const Arguments given(arguments.data(), arguments.size());
  InferencePtr known = cached(reading.key, [&] { return infer(op, given); });

  using Route = Inference::Route;
  if (known->route == Route::kProbe) known = probed(op, given, reading, known);
  if (!known) return run_on_host(op, *stack);  // Which raises the op's own error, at its line.
  const Inference& inference = *known;
  if (inference.route == Route::kTwin) return run_twin(op, *inference.twin, *stack);
  if (inference.route == Route::kHost || reading.writes_twice(inference.call)) return run_on_host(op, *stack);
  if (inference.route == Route::kResize) {
    for (const auto& [operand, sizes] : inference.resizes) at::native::resize_output(reading.operands[operand], sizes);
    return record_op(op, stack);
  }

  if (inference.call.op.seed_slot >= 0) reading.scalars.emplace_back(next_random_key(reading.generator));
  std::vector<at::Tensor> results =
      recorder.record(call_of(known), reading.operands, std::move(reading.scalars),
                      recorder.computes() ? Guesses() : guess_op(inference.call, reading.operands, op, given));
  if (inference.may_refuse && has_nan(results)) return run_on_host(op, *stack);
  c10::SmallVector<c10::IValue, 3> returns;
  auto next = std::make_move_iterator(results.begin());
  for (const Inference::Return& entry : inference.returns) {
    if (entry.alias_of >= 0) {
      returns.push_back(arguments[entry.alias_of]);
    } else if (entry.is_list) {
      returns.emplace_back(std::vector<at::Tensor>(next, next + static_cast<ptrdiff_t>(entry.tensors)));
    } else {
      returns.emplace_back(*next);
    }
    next += static_cast<ptrdiff_t>(entry.tensors);
  }
  torch::jit::drop(*stack, arguments.size());
  stack->insert(stack->end(), std::make_move_iterator(returns.begin()), std::make_move_iterator(returns.end()));
}

void record_copy(const at::Tensor& target, const at::Tensor& given, bool may_share) {
  Recorder& recorder = Recorder::get();
  const at::Tensor source = cut_window(given);
  const Cell& from = prepare_to_read(source);
  const bool replaces = covers_storage(target);
  Cell& to = replaces ? cell_of(target) : prepare_to_read(target);
  note_parameter(target);

  // Values never change, so a whole copy shares its source's. Copies of bare storages keep their type in this way.
  const bool is_whole =
      replaces && covers_storage(source) && target.dtype() == source.dtype() && target.sizes() == source.sizes();
  if (may_share && is_whole && !recorder.keeps_copy_apart(from)) {
    if (target.strides() == source.strides()) return recorder.share(from, to, from.base());
    if (has_geometry(source, *from.base())) return recorder.share(from, to, intern(geometry_of(target)));
  }
  GeometryPtr target_base = replaces ? nullptr : to.base();
  Key key;
  key.add(nullptr);
  key.add_tensor(target, target_base);
  key.add_tensor(source, from.base());
  const InferencePtr copy = cached(key, [&] {
    Inference made;
    made.call.operands = {{target_base, intern(geometry_of(target)), true, replaces},
                          {from.base(), intern(geometry_of(source))}};
    return made;
  });
  recorder.record(call_of(copy), {target, source}, {},
                  recorder.computes() ? Guesses() : guess_copy(copy->call, {target, source}));
}

at::Tensor record(const c10::OperatorHandle& op, Stack arguments) {
  record_op(op, &arguments);
  return arguments.at(0).toTensor();
}

c10::OperatorHandle find_op(const char* name) { return c10::Dispatcher::singleton().findSchemaOrThrow(name, ""); }

}  // namespace meshwright
