#include "shim/recorder/compile/compiled_capture.h"

#include <ATen/SavedTensorHooks.h>
#include <ATen/ThreadLocalState.h>
#include <ATen/autocast_mode.h>
#include <torch/csrc/autograd/graph_task.h>

#include "shim/recorder/device/generator.h"
#include "shim/recorder/device/math_settings.h"
#include "shim/recorder/device/python.h"
#include "shim/recorder/device/recorder.h"
#include "shim/recorder/device/storage.h"

namespace meshwright {
namespace {

// The settings that decide what an op of this thread records.
Ints thread_modes() {
  const MathMode math = current_math();
  Ints modes;
  for (const bool flag :
       {at::GradMode::is_enabled(), c10::InferenceMode::is_enabled(), torch::autograd::get_current_graph_task_id() >= 0,
        wants_plain_attention(), math.tf32_matmuls, math.tf32_convolutions, math.narrow_half_sums,
        math.narrow_bfloat_sums, math.times_convolutions, math.deterministic}) {
    modes.push_back(flag ? 1 : 0);
  }
  modes.push_back(static_cast<int64_t>(c10::get_default_dtype_as_scalartype()));
  for (const c10::DeviceType device : {kMesh, at::kCPU}) {
    const bool enabled = at::autocast::is_autocast_enabled(device);
    modes.push_back(enabled ? static_cast<int64_t>(at::autocast::get_autocast_dtype(device)) : -1);
  }
  return modes;
}

bool is_only_geometry(const at::Tensor& tensor) {
  using enum c10::DispatchKey;
  constexpr c10::DispatchKeySet kExtras(
      {Python, Conjugate, Negative, ZeroTensor, Functionalize, FuncTorchBatched, FuncTorchGradWrapper, Batched});
  return tensor.device().type() == kMesh && !tensor.key_set().has_any(kExtras) && !tensor._fw_grad(0).defined();
}

// For each tensor, the first that has its storage.
std::vector<size_t> first_aliases(const std::vector<at::Tensor>& tensors) {
  std::unordered_map<const c10::StorageImpl*, size_t> seen;
  std::vector<size_t> firsts;
  for (const at::Tensor& tensor : tensors) {
    const c10::Storage& storage = tensor.storage();
    const size_t own = firsts.size();
    firsts.push_back(storage.unique() ? own : seen.try_emplace(storage.unsafeGetStorageImpl(), own).first->second);
  }
  return firsts;
}

int autocast_depth() {
  at::autocast::increment_nesting();
  return at::autocast::decrement_nesting();
}

}  // namespace

Ints describe_capture_inputs(const std::vector<at::Tensor>& inputs) {
  const bool watched = CaptureWriter::current() != nullptr || at::SavedTensorDefaultHooks::get_hooks() ||
                       c10::impl::TorchDispatchModeTLS::stack_len() > 0;
  if (watched || !std::ranges::all_of(inputs, is_only_geometry)) return {};
  const Recorder& recorder = Recorder::get();
  const std::vector<size_t> firsts = first_aliases(inputs);
  Ints numbers = thread_modes();
  for (size_t index = 0; index < inputs.size(); ++index) {
    const at::Tensor& input = inputs[index];
    const Cell& cell = prepare_to_read(input);
    const bool is_base = has_geometry(input, *cell.base());
    auto flags = static_cast<int64_t>(index - firsts[index]);
    for (const bool flag : {is_base, input.requires_grad(), recorder.keeps_copy_apart(cell)}) {
      flags = 2 * flags + (flag ? 1 : 0);
    }
    numbers.insert(numbers.end(), {flags, reinterpret_cast<int64_t>(cell.base().get())});
    if (is_base) continue;
    numbers.insert(numbers.end(), {static_cast<int64_t>(input.scalar_type()), input.storage_offset(), input.dim()});
    numbers.insert(numbers.end(), input.sizes().begin(), input.sizes().end());
    numbers.insert(numbers.end(), input.strides().begin(), input.strides().end());
  }
  return numbers;
}

RandomState RandomState::of_default_generator() {
  return {default_generator().current_seed(), default_generator().get_offset()};
}

void RandomState::install() const {
  at::Generator generator = default_generator();
  generator.set_current_seed(seed);
  generator.set_offset(offset);
}

SavedValues::~SavedValues() {
  for (const auto& [slot, value] : values) --value->holders;
}

void SavedValues::keep(int slot, const ValuePtr& value) {
  ++value->holders;
  values.emplace_back(slot, value);
}

std::vector<ValuePtr> SavedValues::by_slot(int slot_count) const {
  std::vector<ValuePtr> all(slot_count);
  for (const auto& [slot, value] : values) all[slot] = value;
  return all;
}

// Afterwards the thread and the generator are as they were, even if the graph ended halfway.
class CompiledCapture::OpenWriter {
 public:
  OpenWriter(CaptureWriter& writer, const CaptureWriter* forward) : writer_(writer) {
    // On another thread, autograd's ops would miss the writer.
    c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
    writer_.open(forward);
  }
  OpenWriter(const OpenWriter&) = delete;
  OpenWriter& operator=(const OpenWriter&) = delete;
  ~OpenWriter() {
    writer_.close();
    while (autocast_depth() > autocast_depth_) at::autocast::decrement_nesting();
    at::ThreadLocalState::setThreadLocalState(thread_);
  }

  bool has_same_modes() const { return thread_modes() == modes_; }

 private:
  CaptureWriter& writer_;
  at::ThreadLocalState thread_;
  Ints modes_ = thread_modes();
  int autocast_depth_ = autocast_depth();
  // No two captures draw the same key, unless a checkpoint has restored the state.
  BorrowedGenerator generator_{{c10::detail::getNonDeterministicRandom()}};
};

CompiledCapture::CompiledCapture() = default;
CompiledCapture::~CompiledCapture() = default;

CompiledCapture::Tensors CompiledCapture::begin(const Tensors& inputs, const CompiledCapture* forward) {
  is_backward_ = forward != nullptr;
  open_ = std::make_unique<OpenWriter>(writer_, is_backward_ ? &forward->writer_ : nullptr);
  const std::vector<size_t> firsts = first_aliases(inputs);
  std::vector<ValuePtr> values(writer_.capture().slot_count);
  for (size_t index = 0; index < inputs.size(); ++index) {
    const Cell& cell = cell_of(inputs[index]);
    inputs_.push_back({firsts[index], intern(geometry_of(inputs[index]))});
    if (firsts[index] != index) {
      storages_.push_back(storages_[firsts[index]]);
      continue;
    }
    const ValuePtr& value = values.emplace_back(std::make_shared<Value>(cell.base()));
    value->tainted = cell.value()->tainted;
    storages_.push_back({inputs[index].storage().nbytes(), cell.base(), writer_.add_input(value)});
  }
  Tensors stand_ins = inputs_over(values);
  for (const at::Tensor& stand_in : stand_ins) stand_in_cells_.push_back(cell_of(stand_in).id());
  return stand_ins;
}

void CompiledCapture::finish(const Tensors& stand_ins, const Tensors& results) {
  require(open_->has_same_modes(), "it leaves the gradient mode, autocast or a flag of torch.backends changed");
  std::unordered_map<int64_t, size_t> by_cell;
  for (size_t index = 0; index < stand_ins.size(); ++index) {
    const at::Tensor& stand_in = stand_ins[index];
    const Cell& cell = cell_of(stand_in);
    require(cell.id() == stand_in_cells_[index] && has_geometry(stand_in, *inputs_[index].geometry),
            "it changes the shape or the storage of an input");
    if (!stand_in.is_inference() && stand_in._version() > 0) new_versions_.push_back(index);
    if (!by_cell.try_emplace(cell.id(), index).second) continue;
    const Contents now = contents_of(stand_in);
    if (now.slot != storages_[index].slot || now.base != storages_[index].base) writes_.emplace_back(index, now);
  }
  for (const at::Tensor& result : results) {
    View& view = results_.emplace_back();
    if (!result.defined()) continue;
    require(is_only_geometry(result), "one of its results is not a plain tensor on the device");
    // Autograd takes a gradient for its own, and adds to it in place.
    if (is_backward_) by_cell.clear();
    const auto [entry, added] = by_cell.try_emplace(cell_of(result).id(), storages_.size());
    if (added) storages_.push_back(contents_of(result));
    view = {entry->second, intern(geometry_of(result))};
  }
}

void CompiledCapture::end() { open_.reset(); }

void CompiledCapture::note_saved() {
  saved_slots_ = writer_.held_slots();
  for (size_t index = 0; index < inputs_.size(); ++index) saved_slots_.push_back(storages_[index].slot);
  std::ranges::sort(saved_slots_);
  saved_slots_.erase(std::unique(saved_slots_.begin(), saved_slots_.end()), saved_slots_.end());
}

std::vector<bool> CompiledCapture::needs_storages() const {
  std::vector<bool> needed(storages_.size());
  for (const auto& [storage, contents] : writes_) needed[storage] = true;
  for (const View& result : results_) {
    if (result.geometry != nullptr) needed[result.storage] = true;
  }
  std::vector<bool> by_input;
  for (const View& input : inputs_) by_input.push_back(needed[input.storage]);
  return by_input;
}

CompiledCapture::Tensors CompiledCapture::replay(const Tensors& inputs, SavedValues* saved) const {
  const Capture& capture = writer_.capture();
  SavedValues unwanted;
  SavedValues& state = saved == nullptr ? unwanted : *saved;
  if (!is_backward_) {
    state.random_state = RandomState::of_default_generator();
    state.caller = current_site();
  }
  std::vector<ValuePtr> values = state.by_slot(capture.slot_count);
  Ints keys = state.keys;
  while (keys.size() < capture.key_count) keys.push_back(next_random_key(std::nullopt));
  Tensors owners = inputs;  // By storage.
  owners.resize(storages_.size());
  Tensors results;
  for (const View& view : results_) results.push_back(tensor_for(view, owners));

  Recorder::get().record_capture([&](Tape& tape) {
    for (size_t index = 0; index < inputs.size(); ++index)
      values[storages_[index].slot] = cell_of(inputs[index]).value();
    capture.replay(tape, values, keys, state.caller, saved != nullptr);
    for (size_t index = inputs.size(); index < owners.size(); ++index)
      storages_[index].fill(tape, owners[index], values);
    for (const auto& [index, contents] : writes_) contents.fill(tape, inputs[index], values);
    if (is_backward_ || saved == nullptr) return;
    for (const int slot : saved_slots_) saved->keep(slot, values[slot]);
    saved->keys = std::move(keys);
  });
  for (const size_t index : new_versions_) inputs[index].unsafeGetTensorImpl()->bump_version();
  return results;
}

CompiledCapture::Tensors CompiledCapture::saved_inputs(const SavedValues& saved) const {
  Tensors inputs;
  Recorder::get().record_capture([&](Tape&) { inputs = inputs_over(saved.by_slot(writer_.capture().slot_count)); });
  return inputs;
}

c10::Storage CompiledCapture::Contents::new_storage() const {
  return {c10::Storage::use_byte_size_t(), static_cast<int64_t>(bytes), mesh_allocator(), true};
}

void CompiledCapture::Contents::fill(Tape& tape, const at::Tensor& tensor, const std::vector<ValuePtr>& values) const {
  if (slot != Capture::kNoSlot) tape.assign(cell_of(tensor), values[slot], base, WriteLog::Kind::kOp);
}

CompiledCapture::Contents CompiledCapture::contents_of(const at::Tensor& tensor) {
  const Cell& cell = cell_of(tensor);
  writer_.check(cell);
  return {tensor.storage().nbytes(), cell.base(), writer_.slot_of(cell.value())};
}

at::Tensor CompiledCapture::tensor_for(const View& view, Tensors& owners) const {
  if (view.geometry == nullptr) return {};
  at::Tensor& owner = owners[view.storage];
  if (!owner.defined()) return owner = tensor_over(storages_[view.storage].new_storage(), *view.geometry);
  at::Tensor tensor = tensor_over(owner.storage(), *view.geometry);
  if (!tensor.is_inference() && !owner.is_inference()) {
    tensor.unsafeGetTensorImpl()->set_version_counter(owner.unsafeGetTensorImpl()->version_counter());
  }
  return tensor;
}

CompiledCapture::Tensors CompiledCapture::inputs_over(const std::vector<ValuePtr>& values) const {
  Tensors tensors;
  for (const View& input : inputs_) {
    const bool is_first = input.storage == tensors.size();
    const c10::Storage storage = is_first ? storages_[input.storage].new_storage() : tensors[input.storage].storage();
    tensors.push_back(tensor_over(storage, *input.geometry));
    const Contents& contents = storages_[input.storage];
    if (is_first && contents.slot != Capture::kNoSlot) cell_of(storage).assign(values[contents.slot], contents.base);
  }
  return tensors;
}

}  // namespace meshwright
