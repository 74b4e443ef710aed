#pragma once

#include <chrono>

#include "comm/control/shared_inputs.h"
#include "worker/activity.h"
#include "worker/executor.h"
#include "worker/inbox.h"

namespace meshwright {

// What a worker does about its next orders between the instructions of one run. From the backward pass on, a CPU
// answers the read of a loss, so that the script records the next step meanwhile. And any worker has a slow disk fetch
// the rows of the next batch.
class LookAhead {
 public:
  struct Worker {
    int rank;
    const WorkerLink& link;
    Inbox& inbox;
    Activity& activity;
    SharedInputs& shared_inputs;
    const Offloader* offloader;
    bool is_asynchronous;
  };

  LookAhead(Worker worker, const wire::RunT& run, const Executor& executor)
      : worker_(worker), run_(run), executor_(executor) {}

  void reach(const Instruction& instruction, int micro_batch);
  // Tells the script that it may ask.
  void allow_reads();

 private:
  using Clock = std::chrono::steady_clock;

  void answer_reads();
  void prefetch_rows();
  at::Tensor upload_of(int64_t handle) const;

  Worker worker_;
  const wire::RunT& run_;
  const Executor& executor_;
  bool answers_reads_ = false;
  bool has_prefetched_ = false;
  Clock::time_point next_look_;
};

}  // namespace meshwright
