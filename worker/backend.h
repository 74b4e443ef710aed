#pragma once

#include <c10/core/Allocator.h>

#include "comm/collectives/queues.h"
#include "comm/control/message.h"
#include "ir/math_mode.h"
#include "kernels/common/determinism.h"
#include "kernels/common/kernel.h"
#include "kernels/common/pool.h"
#include "worker/offload/conveyor.h"

namespace meshwright {

// A worker's device: its memory, its queues, and the way to and from it. The worker's thread alone may use it.
class Backend {
 public:
  // Either may be called on another thread, and runs end in the order in which they began.
  struct Ending {
    std::function<void(double seconds, double idle_seconds_before)> done;
    std::function<void(const std::exception&)> failed;
  };
  // Gives the seconds from the start of the run, once that has ended.
  using Stamp = std::function<double()>;
  using Sink = std::function<void(std::span<const std::byte>)>;

  virtual ~Backend() = default;

  virtual const Target& target() = 0;
  virtual Queues& queues() = 0;
  virtual Pool& pool() = 0;
  // The most that the pool can have of a device with memory of its own.
  virtual std::optional<int64_t> free_bytes() const { return std::nullopt; }
  // Takes over a block of the pool.
  virtual c10::DataPtr adopt(void* block) const = 0;
  // Gives the pool's unused end back to the system.
  virtual void trim() = 0;
  // The pool may have grown, and a plan is about to run in it.
  virtual void note_arena() {}

  // Host memory for the bytes of a tensor that is not yet filled, to be copied into it unless it is that tensor.
  virtual at::Tensor staging_for(const at::Tensor& tensor) = 0;
  // Host memory that will be the source of many copies.
  virtual void pin(std::span<std::byte> /*memory*/) {}
  // In host memory. It was complete at `made`, or else will be after the work so far.
  virtual at::Tensor download(const at::Tensor& tensor, const Mark& made) = 0;

  // Passes the device's memory to `sink`, in order, as it was at `made`. One other thread may call this.
  virtual void read_out(std::span<const std::byte> memory, const Mark& /*made*/, const Sink& sink) { sink(memory); }
  // For any one thread. Nothing if the device's memory is the host's.
  virtual std::optional<Conveyor::Link> open_link() { return std::nullopt; }

  virtual void set_math(const MathMode& math) { set_determinism(math.algorithms); }
  virtual void begin_run() = 0;
  // For the moment at which the device gets this far.
  virtual Stamp stamp() = 0;
  virtual void end_run(Ending ending) = 0;
  // Waits for the work so far.
  virtual void finish() = 0;
};

// Each joins the job's other ranks. A process can open only one.
std::unique_ptr<Backend> open_cpu(int rank, const wire::ConfigureT& setup);
std::unique_ptr<Backend> open_cuda(int rank, const wire::ConfigureT& setup);

}  // namespace meshwright
