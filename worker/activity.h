#pragma once

#include <mutex>
#include <thread>

#include "comm/control/worker_link.h"

namespace meshwright {

// "aten::mm.default", or "all-reduce" for that boxing and for its Wait.
std::string name_in(const Stage& stage, const Instruction& instruction);
// Null is the wait that ends a run. A queue that `runs_transfers` itself may also wait as it begins one.
bool waits_for_peers(const Instruction* instruction, bool runs_transfers);

// What the worker is doing. A thread of its own tells the daemon at every tick, so a worker whose work is stuck still
// shows that it lives. Any thread may call it.
class Activity {
 public:
  // On the worker's thread.
  explicit Activity(const WorkerLink& link);

  // The message that the worker's thread is handling, or NONE.
  void take(wire::Body kind);
  // One that it has dealt with during a run.
  void count_message();
  // Work of any other kind has got further.
  void advance();

  void set_saving(bool saving);

  void begin_run(bool is_asynchronous);
  // Null for the wait that ends a run.
  void reach(const Stage& stage, const Instruction* instruction, int micro_batch);
  // The worker's thread is done with the run. A GPU may still be at work.
  void leave_run();
  void end_run();

 private:
  wire::RankStateT state();
  std::string place_in_run() const;

  std::mutex mutex_;
  int64_t progress_ = 0;
  wire::Body message_ = wire::Body::NONE;
  int64_t messages_ = 0;
  int64_t measuring_ticks_ = 0;
  int64_t ticks_in_op_ = 0;
  bool is_asynchronous_ = false;
  int saves_ = 0;
  int unfinished_runs_ = 0;
  const Stage* stage_ = nullptr;
  const Instruction* instruction_ = nullptr;
  int micro_batch_ = 0;
  clockid_t worker_clock_;
  int64_t used_nanoseconds_ = 0;      // By the worker's thread, at the last heartbeat.
  int64_t all_used_nanoseconds_ = 0;  // By all threads.
  std::jthread heart_;
};

}  // namespace meshwright
