#pragma once

#include <chrono>
#include "shim/recorder/tape/cut.h"
#include "shim/recorder/tape/families.h"
#include "shim/recorder/tape/plan_cache.h"
#include "shim/recorder/tape/steps.h"
#include "shim/recorder/tape/tape.h"

namespace meshwright {

// Runs cuts on the job. A segment's graph is built and sent only if it has no plans in the cache.
class Runner {
 public:
  Runner(Ticket ticket, Arithmetic arithmetic)
      : ticket_(std::move(ticket)), arithmetic_(std::move(arithmetic)), cache_(ticket_.settings.cached_ops) {}

  // A Tape::Run. Returns without waiting for the workers, with the cut's outputs and kept inputs resident.
  int64_t run(Cut cut);
  // After any call here or on the session has thrown that.
  Tape::Retraction retract(const RunFailure& failure);
  // Connects on first use, so that a process which never needs a result never claims the job.
  Session& session();
  bool is_connected() const { return session_ != nullptr; }
  bool has_failed() const { return session_ && session_->has_failed(); }
  const Ticket& ticket() const { return ticket_; }
  bool computes() const { return ticket_.settings.computes(); }
  // For a value that has been given to the session outside any run.
  ValuePtr adopt(const TensorType& type, Handle handle);
  void synchronize();
  // The launcher is then to let the script end by itself, whatever happens to its job.
  void spare_script();

  // A Tape::Budget, for all ranks together.
  int64_t activation_budget(int64_t wanted_bytes, bool under_autograd);

  // The last that had any work.
  std::optional<wire::DescriptionT> describe_last_plan(bool with_page = false);
  // These do their part only under `meshwright plan`. `why` says why the script's step has not repeated, if it has not.
  void print_plan(const char* why);
  // Ends a script that has no more to show, or that goes round in circles on its placeholders.
  void note_placeholder(const Value& value);

 private:
  struct Sent {
    int64_t run = 0;
    std::shared_ptr<const Undo> undo;
    std::vector<Handle> inputs;
    std::vector<ValuePtr> unsent;  // The inputs, until the session has taken the run.
  };

  // With the sizes of this run, if the entry is a family's.
  std::pair<PlanCache::Entry*, Ints> entry_for(const Undo& cut);
  void drop_finished();
  bool is_worth_planning(const Undo& cut);
  void note_detour();
  [[noreturn]] void print_plan_and_exit(const char* why);
  void note_run(const Segment& segment, int64_t id, const Session::Ran& ran,
                const std::vector<StepTrace::Port>& sources);
  void end_lap();
  void trim_cache();

  Ticket ticket_;
  Arithmetic arithmetic_;
  std::shared_ptr<Session> session_;
  PlanCache cache_;
  Families families_;
  std::deque<Sent> sent_;  // The runs that may still fail.
  int64_t settled_ = 0;
  bool spares_script_ = false;
  int planner_ = 0;  // The one that the steps have been found for.
  StepFinder steps_;
  std::vector<int64_t> least_held_;     // By rank, besides the inputs of each of this lap's runs.
  std::optional<int64_t> state_bytes_;  // On all ranks, after the last training step, its gradients included.
  std::optional<int> last_plan_;
  int64_t last_segment_ = -1;           // That plan's.
  std::optional<std::string> failure_;  // A cut that did not run has left values that can never be computed.

  // Under `meshwright plan`: the reads and cuts since the last update of the weights.
  struct Detour {
    int64_t events = 0;
    std::chrono::steady_clock::duration time{};
    std::chrono::steady_clock::time_point last;
  } detour_;
  int64_t planned_without_gradients_ = 0;
};

}  // namespace meshwright
