#pragma once

#include <map>

#include "ir/step_trace.h"
#include "planner/choice.h"
#include "planner/precedent.h"

namespace meshwright {

// A verified plan, with what the report and the user are told of it.
struct Planned {
  int id = 0;
  SegmentPlan segment;
  bool is_move = false;
  bool has_work = false;  // Matmuls or their like, in it or elsewhere in its step.
  int ops = 0;
  std::map<std::string, int> unsplit_ops;  // Those that run broadcast for want of a rule.
  std::vector<Module> modules;
  std::vector<int> step;  // The plans that were chosen with it, itself included.
  std::string summary;

  // Only the first plan of a step has these.
  std::optional<Stopwatch> effort;
  bool searched = false;  // Otherwise it follows a precedent.
  std::vector<std::string> notices;
};

// As the user knows it. A probe counts as the op that it runs.
const std::string& reported_name(const Op& op);

// Plans one job's segments.
//
// The first graph that uses a set of weights chooses the mesh and the stages. Later graphs, such as an evaluation or a
// batch of another shape, run on the weights where they lie. The choice is made again only with better knowledge: for
// the first training step after an evaluation, and for a step that has begun to repeat and is unlike the one that it
// was made for. A graph that differs from an earlier one only in its sizes takes that one's strategy without a search.
class Planner {
 public:
  // Without a gauge, kernels' scratch memory is only estimated.
  Planner(const Hardware& hardware, const Pins& pins, Gauge gauge = {});

  int64_t memory_limit() const { return hardware_.memory_bytes; }
  // By rank: what the script may hold besides the plan's inputs while it runs.
  std::vector<int64_t> spare_bytes(const Planned& planned) const;
  // From then on a step that does not fit gets its smallest plan and a notice, instead of an error.
  void tolerate_shortage() { tolerates_shortage_ = true; }

  // Before the first plan. They count up from 0 otherwise.
  void number_plans_from(int first) { plans_made_ = first; }

  void add_segment(int64_t segment, const Graph& graph);
  // `placements` say where the inputs lie. Those that the plan needs elsewhere must be moved before it runs.
  // `held_bytes` are as in Conditions. Throws a Shortage if no plan fits.
  const Planned& plan(int64_t segment, const std::vector<Placement>& placements,
                      const std::vector<int64_t>& held_bytes = {});
  // Plans a repeating step's segments together, if that could be better. Gives the first one's new plan, or null.
  const Planned* plan_step(const StepTrace& trace);
  const Planned& plan_moves(const std::vector<Move>& moves);

  // Drops the segments and the plans of moves. Returns all the plans that are gone with them.
  std::vector<int> forget(const std::vector<int64_t>& segments, std::vector<int> moves);

  // By id.
  const std::map<int, Planned>& plans() const { return plans_; }
  int plans_made() const { return plans_made_; }
  std::string summary(int plan) const;
  std::string details(int plan) const;
  std::string page(int plan) const;

 private:
  struct Segment {
    Graph graph;
    std::vector<int> plans;
    std::vector<int> step_plans;  // Within repeating steps. The last is the only one that it uses while that fits.
  };
  // A mesh that a search has put weights on.
  struct Settlement {
    Candidate candidate;
    double trained_seconds = 0;  // The work of the training step that it was chosen for, if any.
    std::vector<std::string> runners_up;
    std::string effort;
    bool saw_gradients = false;
  };

  std::optional<Settlement> settlement_for(const Step& step, bool has_work) const;
  int plan_together(const std::vector<StepSegment>& segments, const std::vector<StepTrace::Link>& links,
                    const std::vector<int64_t>& held_bytes, bool repeats);
  Choice choose_and_gauge(Space& space, const Precedent* precedent, const Conditions& conditions, Stopwatch& watch);
  Planned& add(SegmentPlan segment);

  Hardware hardware_;
  Pins pins_;
  Gauge gauge_;
  ScratchTable scratch_;
  bool tolerates_shortage_ = false;
  std::map<int64_t, Segment> segments_;
  std::map<std::vector<int>, Settlement> settlements_;  // By the stages' axes.
  std::optional<Candidate> latest_;
  std::map<std::string, int> module_stages_;  // The pins that a search has seen. A new one calls for another.
  Precedents precedents_;
  std::map<int, Planned> plans_;
  int plans_made_ = 0;
};

}  // namespace meshwright
