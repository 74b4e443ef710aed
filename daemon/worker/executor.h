#pragma once

#include <future>
#include <map>

#include "comm/collectives/route.h"
#include "comm/control/task_thread.h"
#include "kernels/kernel.h"

namespace meshwright {

// An op that failed, and the recorded call that it came from.
class OpError : public Error {
 public:
  OpError(const std::string& text, int call) : Error(text), origin(call) {}
  int origin;
};

// Runs one rank's program. The calling thread is the compute queue, and allocates all memory. Collectives run in
// order on the communication queue, or on the calling thread when there is nothing to overlap them with.
class Executor {
 public:
  Executor(Program program, bool tuned_kernels, Transport& transport, TaskThread& communication);
  Executor(const Executor&) = delete;
  Executor& operator=(const Executor&) = delete;

  const Program& program() const { return program_; }
  // For each run.
  int64_t flops() const { return flops_; }
  int64_t sent_bytes() const { return sent_bytes_; }

  // The outputs are contiguous, and hold no more memory than they show.
  Tensors run(Tensors inputs, Scalars scalars);

 private:
  using Step = std::function<void(Scalars)>;

  Step prepare(const Compute& compute, const std::vector<BufferId>& dying, bool tuned);
  Step prepare(const Boxing& boxing, int position);
  at::Tensor allocate(BufferId buffer) const;
  void store(BufferId buffer, at::Tensor tensor);

  const Program program_;
  Transport& transport_;
  TaskThread& communication_;
  std::vector<Shape> shapes_;  // By buffer.
  std::vector<Step> steps_;    // By instruction.
  int64_t flops_ = 0;
  int64_t sent_bytes_ = 0;

  // The state of a run.
  Tensors tensors_;
  std::map<int, std::future<void>> in_flight_;
};

}  // namespace meshwright
