#pragma once

#include <functional>

#include "launch/supervise/job.h"

namespace meshwright {

// Keeps a job's event loop running, and tells the user of each of its problems once.
class Watch {
 public:
  // Says whether the process that uses the job is done with it.
  using UserEnded = std::function<bool()>;

  Watch(EventLoop& loop, Job& job) : loop_(loop), job_(job) {}

  // Returns false if the job failed or its user ended first.
  bool await_workers(const UserEnded& ended);
  // Returns false if the job has failed, and its user has not ended by itself soon after.
  bool await_end(const UserEnded& ended);
  // Ends the job. Returns whether it was free of problems.
  bool finish(bool script_failed);

 private:
  bool has_failed();
  // Recovers meanwhile, as often as it must.
  void run_until(const UserEnded& ended, bool or_ready);

  EventLoop& loop_;
  Job& job_;
  size_t told_ = 0;
};

}  // namespace meshwright
