#pragma once

#include "client/dispatch/courier.h"
#include "client/dispatch/journal.h"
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
    // Has the workers write a value to their nodes' disks. Null if they cannot.
    std::function<StoredPtr(Handle, const Holdings::Held&)> shelve;
    // For a value that the workers have just read: a source that will still have it in a recovery.
    std::function<StoredPtr(Handle, const Holdings::Held&, const StoredPtr&)> secure;
  };
  struct Outcome {
    std::shared_ptr<const KnownPlan> plan;
    std::vector<int64_t> held_bytes;  // By rank: what the script held there besides the inputs.
  };

  Dispatcher(Uplink& uplink, const Ticket& ticket, const Arithmetic& arithmetic, Hooks hooks)
      : uplink_(uplink),
        courier_(uplink, arithmetic),
        memory_bytes_(ticket.memory_bytes),
        offloads_(ticket.settings.pins.may_offload()),
        computes_(ticket.settings.computes()),
        most_moves_(ticket.settings.cached_ops / 4),
        hooks_(std::move(hooks)) {}

  const Holdings& holdings() const { return holdings_; }
  int64_t next_run() { return next_run_++; }

  // Throws a RunFailure if there is no room for it.
  Outcome run(const Order& order);
  void release(std::vector<Handle> handles);
  void forget(std::vector<int64_t> segments);
  Terms read(Handle handle, const Holdings::Held& value) { return courier_.read(handle, value); }
  // Whether each rank has room for its piece of so many bytes more, and for moving it later.
  bool has_room_for(int64_t bytes) const;
  // Gives values to the workers before a plan says where: from the user's files spread over all ranks, and images each
  // whole on one. Throws if one cannot be read, and then none is parked.
  void park(std::vector<Journal::Parked> values);
  // Such a value needs no room.
  bool reads_in_place(const Stored& stored, DType dtype) const;
  // Adds up the terms of those that are partial.
  void reduce(const std::vector<Handle>& handles);
  // The first segment's new plan, if planning them together has given them new ones. The trace may be of an earlier
  // planner, and then gives none.
  std::shared_ptr<const KnownPlan> plan_step(const StepTrace& trace);
  void correct(Message hardware) { ask(std::move(hardware)); }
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
  // The lead has been replaced. The plans stay, but a new planner will know none of them. Returns its first's number.
  int hand_over();
  bool needs_planner() const { return needs_planner_; }
  // For a value of a snapshot that has been restored on other nodes.
  void note_restored(Handle handle, Holdings::Held value) { holdings_.put(handle, std::move(value)); }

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
  bool read_again(Handle handle, const Placement& placement);
  void note_parked(Journal::Parked parked);
  bool move_by_disk(Handle handle, const Move& move);
  PlanPtr plan_for(const Order& order, const std::vector<int64_t>& held_bytes);
  MovePlan plan_for(const std::vector<Move>& moves);
  // Returns the predicted peak.
  int64_t move(const std::vector<Move>& moves, const std::vector<Handle>& handles);
  void drop_plans(wire::ForgetT request, std::vector<int64_t> segments = {});
  void commit(const Order& order, const PlanPtr& plan);
  void account_for(const Order& order, const KnownPlan& known);
  void apply(const Journal::Entry& entry);
  void send(const Journal::Entry& entry);
  void send_run(const Order& order, const KnownPlan& plan);
  void send_parked(std::span<const Journal::Parked> values);

  Uplink& uplink_;
  Courier courier_;
  int64_t memory_bytes_;
  bool offloads_;
  bool computes_;
  int64_t most_moves_;
  Hooks hooks_;
  int64_t next_run_ = 0;
  int64_t next_serial_ = 0;
  int first_plan_ = 0;
  int next_plan_ = 0;
  bool has_planner_ = false;
  bool needs_planner_ = false;
  std::set<int64_t> unsent_graphs_;  // Of the segments whose plans were all made by earlier planners.
  int next_decoder_ = 0;
  bool is_rewound_ = false;
  Holdings holdings_;
  std::map<Handle, StoredPtr> read_in_place_;  // Of those that no run has used yet.
  // By segment, and by where the inputs lie. Only a family has several for one key, each for its own sizes.
  std::map<int64_t, std::multimap<std::vector<Placement>, PlanPtr>> plans_;
  std::map<std::vector<Move>, MovePlan> move_plans_;
  int64_t planned_moves_ = 0;
  std::map<int, std::vector<Message>> loads_;  // Of all the plans that the planner has.
  std::optional<int> last_with_work_;
  std::set<int> loaded_;  // On the present workers.
};

}  // namespace meshwright
