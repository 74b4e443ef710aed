#include "shim/recorder/device/recorder.h"

#include <ATen/ops/from_blob.h>
#include <ATen/ops/maximum.h>
#include <ATen/ops/minimum.h>
#include <pthread.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/function.h>

#include "shim/recorder/device/math_settings.h"
#include "shim/recorder/device/python.h"
#include "shim/recorder/device/scope.h"
#include "shim/recorder/device/spell.h"
#include "shim/recorder/device/storage.h"
#include "shim/recorder/tape/capture.h"

namespace meshwright {
namespace {

Recorder* installed = nullptr;
bool forked = false;
thread_local int shape_readings = 0;

// Of a device's memory, so much may go to inputs that wait for a cut.
constexpr int64_t kInputShare = 8;

at::Tensor tensor_over(const Blob& blob, const TensorType& type) {
  const auto dtype = static_cast<at::ScalarType>(type.dtype);
  return at::from_blob(
      blob.bytes.data(), type.shape, [owner = blob.owner](void*) {}, at::TensorOptions(dtype));
}

// Into the first term, by way of the second. No Python mode may see it, as it may run under the recorder's lock.
Blob combine(const TensorType& type, const Terms& value) {
  const c10::impl::ExcludeDispatchKeyGuard no_python(c10::python_ks);
  if (value.terms.size() == 1) return value.terms[0];
  at::Tensor total = tensor_over(value.terms[0], type);
  // A loss has a term on every rank, and making a tensor takes longer than adding one.
  const at::Tensor term = tensor_over(value.terms[1], type);
  for (size_t index = 1; index < value.terms.size(); ++index) {
    if (index > 1) std::ranges::copy(value.terms[index].bytes, value.terms[1].bytes.begin());
    if (value.reduction == Reduction::kSum) {
      total.add_(term);
    } else {
      total.copy_(value.reduction == Reduction::kMax ? at::maximum(total, term) : at::minimum(total, term));
    }
  }
  return value.terms[0];
}

Blob cast(const Blob& elements, DType from, DType to) {
  const c10::impl::ExcludeDispatchKeyGuard no_python(c10::python_ks);
  const int64_t count = std::ssize(elements.bytes) / item_size(from);
  Blob converted = Blob::allocate(count * item_size(to));
  tensor_over(converted, {to, {count}}).copy_(tensor_over(elements, {from, {count}}));
  return converted;
}

}  // namespace

Recorder::Recorder(Ticket ticket)
    : runner_(std::move(ticket), {combine, cast}),
      tape_([this](Cut cut) { return runner_.run(std::move(cut)); },
            [this](int64_t wanted_bytes, bool under_autograd) {
              return runner_.activation_budget(wanted_bytes, under_autograd);
            },
            std::max<int64_t>(runner_.ticket().memory_bytes / kInputShare, 1)) {}

template <class Work>
auto Recorder::guarded(std::unique_lock<std::mutex>& lock, Work work) {
  for (std::optional<int64_t> seam;;) {
    try {
      if (seam) tape_.cut_at_seam(*std::exchange(seam, std::nullopt));
      return work();
    } catch (const RunFailure& failure) {
      Tape::Retraction retraction = runner_.retract(failure);
      tape_.put_back(retraction);
      if (failure.is_refusal()) seam = tape_.find_seam(retraction);
      if (seam) continue;
      const int64_t undone = tape_.abandon(retraction, failure);
      retraction = {};
      updating_ = false;
      lock.unlock();
      raise_failure(failure.kind, failure.what(), undone);
    } catch (const FailedResult& failure) {
      lock.unlock();
      raise_failure(failure.kind, failure.what(), std::nullopt);
    } catch (const Error&) {
      if (!lock) lock.lock();
      if (runner_.has_failed()) runner_.spare_script();
      throw;
    }
  }
}

void Recorder::install(Ticket ticket) {
  require(installed == nullptr, "the mesh device is installed already");
  installed = new Recorder(std::move(ticket));
  pthread_atfork(nullptr, nullptr, [] { forked = true; });
}

Recorder& Recorder::get() {
  TORCH_CHECK(!forked, "A forked process, such as a DataLoader worker, cannot use the mesh device. ",
              "Keep its tensors on the CPU, and move each batch in the main process.");
  return *installed;
}

void Recorder::prepare_tape(std::unique_lock<std::mutex>& lock) {
  // A cut waits for room too, but no signal can reach it there, least of all on autograd's thread.
  if (tape_.may_cut_soon() && torch::autograd::get_current_graph_task_id() < 0) {
    await_runs(lock, Session::kRunsAhead - 1);
  }
  follow_autograd();
  tape_.limit_length();
}

void Recorder::follow_autograd() {
  const bool inside = torch::autograd::get_current_graph_task_id() >= 0;
  if (std::exchange(in_backward_, inside) || !inside) return;
  tape_.begin_backward();
  torch::autograd::Engine::get_default_engine().queue_callback([this] {
    const std::lock_guard lock(mutex_);
    in_backward_ = false;
    tape_.end_backward();
  });
}

// A backward op has no Python frame of its own, so it takes the line of the forward op with its sequence number.
Site Recorder::attribute(const std::optional<Site>& forward_site) {
  const uint64_t sequence =
      forward_site ? at::sequence_number::peek() - 1 : torch::autograd::get_current_node()->sequence_nr();
  auto& [remembered, site] = forward_sites_[sequence % forward_sites_.size()];
  if (forward_site) {
    if (remembered != sequence) std::tie(remembered, site) = std::pair(sequence, *forward_site);
    return *forward_site;
  }
  return remembered == sequence ? Site{site.script, site.library, true} : Site{.backward = true};
}

bool Recorder::await(std::unique_lock<std::mutex>& lock,
                     c10::function_ref<bool(Session&, std::chrono::milliseconds)> wait) {
  constexpr std::chrono::milliseconds kPatience{100};
  if (!runner_.is_connected()) return false;
  Session& session = runner_.session();
  if (wait(session, {})) return false;
  lock.unlock();
  while (!wait(session, kPatience)) handle_signals();
  lock.lock();
  return true;
}

bool Recorder::await_runs(std::unique_lock<std::mutex>& lock, size_t unfinished) {
  return await(lock, [&](Session& session, auto patience) { return session.await_runs(unfinished, patience); });
}

std::vector<at::Tensor> Recorder::record(const CallPtr& shared, c10::ArrayRef<at::Tensor> operands,
                                         std::vector<Scalar> scalars, Guesses guesses) {
  const Call& call = *shared;
  const auto node = std::make_shared<Node>();
  node->call = shared;
  node->scalars = std::move(scalars);
  CaptureWriter* writer = CaptureWriter::current();
  std::optional<Site> site;
  if (!torch::autograd::get_current_node()) site = writer == nullptr ? current_site() : traced_site();
  node->scope = current_scope();
  node->math = current_math();
  node->note.under_autograd = at::GradMode::is_enabled();
  node->note.differentiable = node->note.under_autograd && std::ranges::any_of(operands, [](const at::Tensor& operand) {
                                return operand.defined() && operand.requires_grad();
                              });
  node->inputs.resize(operands.size());
  std::vector<at::Tensor> results;
  for (const GeometryPtr& result : call.results)
    results.push_back(result == nullptr ? at::Tensor() : new_tensor(*result));

  std::unique_lock lock(mutex_);
  node->note.site = attribute(site);
  ScriptTimes::of_process().reach(line_at(node->note.site));
  guarded(lock, [&] {
    if (writer == nullptr) prepare_tape(lock);
    c10::SmallVector<Cell*, 4> cells;  // By output.
    std::vector<ValuePtr> outputs;
    auto produce = [&](const at::Tensor& tensor, const GeometryPtr& base) {
      cells.push_back(base ? &cell_of(tensor) : nullptr);
      outputs.push_back(base ? std::make_shared<Value>(base) : nullptr);
      if (base && !guesses.empty()) outputs.back()->guess = guesses[outputs.size() - 1];
    };
    for (size_t index = 0; index < operands.size(); ++index) {
      const Call::Operand& operand = call.operands[index];
      if (writer != nullptr && operands[index].defined()) writer->check(cell_of(operands[index]));
      if (operand.base != nullptr) node->inputs[index] = cell_of(operands[index]).value();
      if (operand.writes) produce(operands[index], operand.replaces ? operand.view : operand.base);
    }
    for (size_t index = 0; index < results.size(); ++index) produce(results[index], call.results[index]);
    writer == nullptr ? tape_.append(node, outputs) : writer->add_step(*node, outputs);
    for (size_t index = 0; index < outputs.size(); ++index) {
      if (outputs[index]) assign(*cells[index], outputs[index], outputs[index]->geometry, WriteLog::Kind::kOp);
    }
  });
  return results;
}

void Recorder::record_capture(c10::function_ref<void(Tape&)> write) {
  const Spell spell(ScriptTimes::Cause::kRecording);
  std::unique_lock lock(mutex_);
  guarded(lock, [&] {
    prepare_tape(lock);
    write(tape_);
  });
}

void Recorder::assign(Cell& cell, ValuePtr value, const GeometryPtr& base, WriteLog::Kind kind) {
  CaptureWriter::current() == nullptr ? tape_.assign(cell, std::move(value), base, kind)
                                      : cell.assign(std::move(value), base);
}

void Recorder::share(const Cell& from, Cell& to, const GeometryPtr& base) {
  if (const CaptureWriter* writer = CaptureWriter::current()) {
    writer->check(from);
    writer->check(to);
  }
  std::unique_lock lock(mutex_);
  guarded(lock, [&] { assign(to, from.value(), base, WriteLog::Kind::kCopy); });
}

void Recorder::note_rebinding(const at::Tensor& tensor, const at::Tensor& heir) {
  if (!has_cell(tensor) || !has_cell(heir) || CaptureWriter::current() != nullptr) return;
  const std::lock_guard lock(mutex_);
  Cell& cell = cell_of(tensor);
  if (cell.value() && !tensor.is_alias_of(heir))
    tape_.note_rebinding(cell, geometry_of(tensor), cell_of(heir), heir.storage_offset());
}

std::optional<at::Tensor> Recorder::take_forerunner(const at::Tensor& heir) {
  if (!has_cell(heir)) return std::nullopt;
  const std::lock_guard lock(mutex_);
  const auto found = cell_of(heir).forerunners.extract(heir.storage_offset());
  if (!found) return std::nullopt;
  const auto& [value, base, view] = found.mapped();
  const c10::Storage storage = new_tensor(*base).storage();
  cell_of(storage).assign(value, base);
  return meshwright::tensor_over(storage, view);
}

at::Tensor Recorder::read(const Cell& cell) {
  require(CaptureWriter::current() == nullptr,
          "it reads a value from the device, as an op in the script's process does");
  const Spell spell(ScriptTimes::Cause::kReads);
  std::unique_lock lock(mutex_);
  const ValuePtr& value = cell.value();
  auto until_issued = [](Session& session, auto patience) { return session.await_issue(patience); };
  return guarded(lock, [&] {
    // Each wait lets other code run, which may give the storage another value.
    while (!value->upload && !value->failure) {
      if (value->producer ? await_runs(lock, Session::kRunsAhead - 1) : await(lock, until_issued)) continue;
      if (!value->producer) break;
      tape_.compute(value);
    }
    value->check_sound();
    const TensorType type = value->geometry->type();
    if (value->upload && std::ssize(value->upload->whole.bytes) == type.bytes())
      return tensor_over(value->upload->whole, type);
    Session& session = runner_.session();
    if (value->upload && value->upload->stored) {
      const Blob batch = Blob::allocate(type.bytes());
      session.fetch_batch(*value->upload->stored, batch.bytes);
      return tensor_over(batch, type);
    }
    if (!computes()) {
      runner_.note_placeholder(*value);
      const c10::impl::ExcludeDispatchKeyGuard no_python(c10::python_ks);
      return placeholder_for(*value).contiguous();
    }
    const std::optional<Terms> terms = session.read(value->resident.value().handle, shape_readings > 0);
    lock.unlock();
    return terms ? tensor_over(combine(type, *terms), type) : read(cell);
  });
}

Recorder::ReadingShape::ReadingShape() { ++shape_readings; }
Recorder::ReadingShape::~ReadingShape() { --shape_readings; }

// A spawned process runs the script's first lines again, and may load a model that it will never use.
Session* Recorder::find_session() {
  if (!computes() || CaptureWriter::current() != nullptr) return nullptr;
  const std::lock_guard lock(mutex_);
  Session& session = runner_.session();
  if (!has_job_) has_job_ = session.has_joined();
  return *has_job_ ? &session : nullptr;
}

template <class Work>
std::invoke_result_t<Work, Session&> Recorder::when_idle(Work work) {
  Session* session = find_session();
  if (session == nullptr) return {};
  std::unique_lock lock(mutex_);
  return guarded(lock, [&] {
    await_runs(lock, 0);
    return work(*session);
  });
}

ValuePtr Recorder::load(DType dtype, const StoredPtr& stored) {
  return when_idle([&](Session& session) {
    const std::optional<Handle> handle = session.load(dtype, stored);
    return handle ? runner_.adopt({dtype, stored->type.shape}, *handle) : nullptr;
  });
}

std::vector<ValuePtr> Recorder::decode(const std::vector<std::pair<Shape, Blob>>& images) {
  return when_idle([&](Session& session) {
    std::vector<ValuePtr> values;
    for (const Handle handle : session.decode(images).value_or(std::vector<Handle>()))
      values.push_back(runner_.adopt({DType::kUInt8, images[values.size()].first}, handle));
    return values;
  });
}

std::vector<std::string> Recorder::digest(const std::vector<std::shared_ptr<const UserFile>>& files) {
  return when_idle([&](Session& session) { return session.digest(files); });
}

std::shared_ptr<CheckpointWriter> Recorder::save(CheckpointWriter::Request request,
                                                 const std::vector<const Cell*>& cells) {
  std::unique_lock lock(mutex_);
  return guarded(lock, [&] {
    if (std::ranges::any_of(cells, [](const Cell* cell) { return cell->value()->producer != nullptr; }))
      await_runs(lock, Session::kRunsAhead - 1);
    for (const Cell* cell : cells) tape_.compute(cell->value());
    std::vector<Handle> handles;
    for (const Cell* cell : cells) {
      cell->value()->check_sound();
      handles.push_back(cell->value()->resident.value().handle);
    }
    return runner_.session().save(request, handles);
  });
}

void Recorder::note_host_op(const std::string& name) {
  const std::lock_guard lock(mutex_);
  runner_.session().note_host_op(name);
}

bool Recorder::workers_have(const std::string& name) {
  std::unique_lock lock(mutex_);
  return guarded(lock, [&] { return runner_.session().workers_have(name); });
}

std::optional<wire::DescriptionT> Recorder::describe_last_plan() {
  std::unique_lock lock(mutex_);
  return guarded(lock, [&] { return runner_.describe_last_plan(); });
}

void Recorder::spare_script() {
  const std::lock_guard lock(mutex_);
  runner_.spare_script();
}

int64_t Recorder::begin_update() {
  const std::lock_guard lock(mutex_);
  updating_ = true;
  return tape_.begin_update();
}

void Recorder::begin_inference(const void* model) {
  if (CaptureWriter::current() != nullptr || updating_ || torch::autograd::get_current_graph_task_id() >= 0) return;
  std::unique_lock lock(mutex_);
  if (!tape_.begin_inference(model)) return;
  lock.unlock();
  flush();
}

void Recorder::finish_planning() {
  const std::lock_guard lock(mutex_);
  runner_.print_plan("it ended");
}

void Recorder::flush() {
  require(CaptureWriter::current() == nullptr, "it waits for the device");
  const Spell spell(ScriptTimes::Cause::kRecording);
  std::unique_lock lock(mutex_);
  updating_ = false;
  guarded(lock, [&] {
    await_runs(lock, Session::kRunsAhead - 1);
    tape_.flush();
  });
}

void Recorder::synchronize() {
  flush();
  drain();
}

void Recorder::drain() {
  const Spell spell(ScriptTimes::Cause::kReads);
  std::unique_lock lock(mutex_);
  guarded(lock, [&] {
    await_runs(lock, 0);
    runner_.synchronize();
  });
}

}  // namespace meshwright
