#pragma once

#include "shim/recorder/cut.h"
#include "shim/recorder/plan_cache.h"
#include "shim/recorder/steps.h"

namespace meshwright {

// Runs cuts on the job. A segment's graph is built and sent only if it has no plans in the cache.
class Runner {
 public:
  Runner(Ticket ticket, Combine combine)
      : ticket_(std::move(ticket)), combine_(std::move(combine)), cache_(ticket_.cached_ops) {}

  // Returns without waiting for the workers, with the cut's outputs and kept inputs resident.
  void run(Cut cut);
  // Connects on first use, so that a process which never needs a result never claims the job.
  Session& session();
  bool is_connected() const { return session_ != nullptr; }
  const Ticket& ticket() const { return ticket_; }
  void synchronize();

  // A Tape::Budget, for all ranks together.
  int64_t activation_budget(int64_t wanted_bytes, bool under_autograd);

  // The last that had any work.
  std::optional<wire::DescriptionT> describe_last_plan(bool with_page = false);
  // These do their part only under `meshwright plan`. `why` says why the script's step has not repeated, if it has not.
  void print_plan(const char* why);
  [[noreturn]] void print_plan_and_exit(const char* why);

 private:
  void note_run(const Segment& segment, int64_t id, const Session::Ran& ran,
                const std::vector<StepTrace::Port>& sources);
  void end_lap();
  void trim_cache();

  Ticket ticket_;
  Combine combine_;
  std::shared_ptr<Session> session_;
  PlanCache cache_;
  int planner_ = 0;  // The one that the steps have been found for.
  StepFinder steps_;
  std::vector<int64_t> least_held_;     // By rank, besides the inputs of each of this lap's runs.
  std::optional<int64_t> state_bytes_;  // On all ranks, after the last training step, its gradients included.
  std::optional<int> last_plan_;
  int64_t last_segment_ = -1;           // That plan's.
  std::optional<std::string> failure_;  // A cut that did not run has left values that can never be computed.
};

}  // namespace meshwright
