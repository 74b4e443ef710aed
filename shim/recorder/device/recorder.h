#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/FunctionRef.h>

#include <mutex>

#include "shim/recorder/device/placeholders.h"
#include "shim/recorder/tape/runner.h"
#include "shim/recorder/tape/tape.h"

namespace meshwright {

constexpr c10::DeviceType kMesh = c10::DeviceType::PrivateUse1;

// The state behind the mesh device. Any thread may call it, but not a forked process.
// When a run fails, the call that hears of it goes back to before the failure, and raises the script's exception.
// Its lock is never held while Python runs, so it cannot deadlock with the GIL.
class Recorder {
 public:
  // PyTorch's dispatcher gives kernels no context, so there is one, which lasts as long as the process.
  static void install(Ticket ticket);
  static Recorder& get();

  // Adds a node for a call, updates the storages that it writes, and returns its new tensors.
  // `operands` are the mesh tensors that the call's operands describe.
  std::vector<at::Tensor> record(const CallPtr& shared, c10::ArrayRef<at::Tensor> operands, std::vector<Scalar> scalars,
                                 Guesses guesses);
  // Lets `write` append to the tape and assign cells, under the lock.
  void record_capture(c10::function_ref<void(Tape&)> write);
  // Gives `to` the value of `from`, laid out as `base` says.
  void share(const Cell& from, Cell& to, const GeometryPtr& base);
  // `heir` takes the place of `tensor` in the script. If the run that computes it fails, it has a forerunner: what
  // `tensor` was when that happened. Either may be on any device.
  void note_rebinding(const at::Tensor& tensor, const at::Tensor& heir);
  std::optional<at::Tensor> take_forerunner(const at::Tensor& heir);
  // The value of a storage, contiguous, on the CPU. It must not be written to.
  at::Tensor read(const Cell& cell);
  // While one lives, what this thread reads decides a result's shape, so a recovery must compute the same.
  struct ReadingShape {
    ReadingShape();
    ReadingShape(const ReadingShape&) = delete;
    ReadingShape& operator=(const ReadingShape&) = delete;
    ~ReadingShape();
  };
  // As the session's. These give nothing if it declines, if nothing is computed, or if another process has the job.
  ValuePtr load(DType dtype, const StoredPtr& stored);
  std::vector<ValuePtr> decode(const std::vector<std::pair<Shape, Blob>>& images);
  std::vector<std::string> digest(const std::vector<std::shared_ptr<const UserFile>>& files);
  // Of the storages' values as they are now. None may be an upload.
  std::shared_ptr<CheckpointWriter> save(CheckpointWriter::Request request, const std::vector<const Cell*>& cells);
  // For the calls that need no lock. Null in the same cases.
  Session* find_session();

  void note_host_op(const std::string& name);
  // Whether the job computes at all, and every worker has the op.
  bool workers_have(const std::string& name);
  bool computes() const { return runner_.computes(); }
  bool has_gpus() const { return !runner_.ticket().gpu_name.empty(); }
  const Settings& settings() const { return runner_.ticket().settings; }
  bool shares_inputs() const { return runner_.ticket().shares_inputs; }

  std::optional<wire::DescriptionT> describe_last_plan();
  // Under `meshwright plan`, prints the last plan of a script that has ended before its step repeated.
  void finish_planning();

  // A person is debugging the script.
  void spare_script();

  // As the tape's.
  int64_t begin_update();
  void begin_inference(const void* model);
  // Whether a copy of the storage must have memory of its own from the start, as an optimizer's state must. Otherwise
  // the first step would need less memory than the later ones.
  bool keeps_copy_apart(const Cell& from) const { return updating_ && from.value()->tainted; }
  void flush();
  void synchronize();
  // Waits for what has been sent, and sends nothing more.
  void drain();

 private:
  explicit Recorder(Ticket ticket);
  // Calls `work`, which may run cuts or wait for them.
  template <class Work>
  auto guarded(std::unique_lock<std::mutex>& lock, Work work);
  // Makes the cuts that are due before the next op.
  void prepare_tape(std::unique_lock<std::mutex>& lock);
  void follow_autograd();
  // A capture that is being captured has storages of its own, which no failure concerns.
  void assign(Cell& cell, ValuePtr value, const GeometryPtr& base, WriteLog::Kind kind);
  // Calls `wait` until it succeeds within its patience. Meanwhile it lets go of the lock, and Python handles its
  // signals. What a handler raises, such as KeyboardInterrupt, passes through and leaves everything as it was.
  // Returns whether it had to wait.
  bool await(std::unique_lock<std::mutex>& lock, c10::function_ref<bool(Session&, std::chrono::milliseconds)> wait);
  // Until at most so many runs are unfinished.
  bool await_runs(std::unique_lock<std::mutex>& lock, size_t unfinished);
  // Calls `work` with the session once the workers have no run left, and so answer at once.
  template <class Work>
  std::invoke_result_t<Work, Session&> when_idle(Work work);
  Site attribute(const std::optional<Site>& forward_site);

  std::mutex mutex_;
  Runner runner_;
  Tape tape_;
  std::optional<bool> has_job_;
  bool in_backward_ = false;
  std::atomic<bool> updating_ = false;
  std::vector<std::pair<uint64_t, Site>> forward_sites_{size_t{1} << 16, {UINT64_MAX, {}}};  // A ring.
};

}  // namespace meshwright
