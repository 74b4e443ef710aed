#pragma once

#include "client/dispatch/heap.h"
#include "client/dispatch/journal.h"
#include "client/dispatch/pieces.h"
#include "client/dispatch/run_failure.h"
#include "client/dispatch/ticket.h"
#include "client/dispatch/uplink.h"
#include "ir/step_trace.h"

namespace meshwright {

// Turns orders into messages: gets their plans, moves their inputs, and keeps track of where each value lies.
//
// Each change to the workers is one journal entry, which nothing can interrupt. So when a call is Interrupted, all
// that it has done so far is in the journal, and it can be made again.
class Dispatcher {
 public:
  // One run computing and one waiting keeps the workers busy, and bounds the inputs that are on their way.
  static constexpr size_t kRunsAhead = 2;

  struct Hooks {
    std::function<void(const Journal::Entry&)> record;
    // Called when a wait is interrupted. True if new workers now stand exactly where the old ones stood.
    std::function<bool()> resume;
  };
  struct Outcome {
    int plan = 0;
    bool has_work = false;
    std::vector<int64_t> held_bytes;  // By rank: what the script held there besides the inputs.
  };

  Dispatcher(Uplink& uplink, const Ticket& ticket, Hooks hooks)
      : uplink_(uplink),
        computes_(ticket.settings.computes()),
        most_moves_(ticket.settings.cached_ops / 4),
        hooks_(std::move(hooks)) {}

  const Holdings& holdings() const { return holdings_; }
  int64_t next_run() { return next_run_++; }

  // Throws a RunFailure if there is no room for it.
  Outcome run(const Order& order);
  void release(std::vector<Handle> handles);
  void forget(std::vector<int64_t> segments);
  Terms read(Handle handle, const Holdings::Held& value);
  // The first segment's new plan, if planning them together has given them new ones. The trace may be of an earlier
  // planner, and then gives none.
  std::shared_ptr<const KnownPlan> plan_step(const StepTrace& trace);
  std::optional<wire::DescriptionT> describe(int plan, bool with_page);

  // Whether the lead has a planner that knows this job's plans.
  bool has_planner() const { return has_planner_; }
  void note_new_workers() { loaded_.clear(); }
  // Sends the entry again, as it was.
  void repeat(const Journal::Entry& entry);
  // After runs have been retracted from the journal. Until `resume`, a call that was under way is Interrupted.
  void rewind(const Holdings::Values& snapshot, const Journal& journal);
  void resume() { is_rewound_ = false; }
  // Forgets all plans and values. Returns the number of the new planner's first plan.
  int start_afresh();
  // Spreads the value over all ranks, until a plan wants it.
  void park(Handle handle, const TensorType& type, bool weight, const Blob& whole);

 private:
  using PlanPtr = std::shared_ptr<const KnownPlan>;
  struct MovePlan {
    std::shared_ptr<const Program> program;
    PlanPtr plan;
  };

  template <class Wait>
  auto patiently(Wait wait);
  Message ask(Message request);
  PlanPtr take_plan(const Message& reply);
  PlanPtr plan_for(const Order& order, const std::vector<int64_t>& held_bytes);
  MovePlan plan_for(const std::vector<Move>& moves);
  // Returns the predicted peak.
  int64_t move(const std::vector<Move>& moves, const std::vector<Handle>& handles);
  void drop_plans(wire::ForgetT request);
  void commit(const Order& order, const PlanPtr& plan);
  void account_for(const Order& order, const KnownPlan& plan);
  void apply(const Journal::Entry& entry);
  void send(const Journal::Entry& entry);
  void send_run(const Order& order, const KnownPlan& plan);
  void upload(Handle handle, const TensorType& type, const Placement& placement, const Blob& whole, bool of_model,
              std::vector<Blob>& lent);

  Uplink& uplink_;
  bool computes_;
  int64_t most_moves_;
  Hooks hooks_;
  HeapTrimmer heap_;
  int64_t next_run_ = 0;
  int64_t next_serial_ = 0;
  int first_plan_ = 0;
  int next_plan_ = 0;
  bool has_planner_ = false;
  bool is_rewound_ = false;
  Holdings holdings_;
  std::map<int64_t, std::map<std::vector<Placement>, PlanPtr>> plans_;  // By segment, and by where the inputs lie.
  std::map<std::vector<Move>, MovePlan> move_plans_;
  int64_t planned_moves_ = 0;
  std::map<int, std::vector<Message>> loads_;  // Of all the plans that the planner has.
  std::optional<int> last_with_work_;
  std::set<int> loaded_;  // On the present workers.
};

}  // namespace meshwright
