#pragma once

#include <map>

#include "ir/step_trace.h"
#include "planner/choosing/mesh_policy.h"
#include "planner/choosing/ranges.h"
#include "planner/choosing/step_planning.h"

namespace meshwright {

// A verified plan, with what the report and the user are told of it.
struct Planned {
  int id = 0;
  SegmentPlan segment;
  bool is_move = false;
  bool has_work = false;  // Matmuls or their like, in it or elsewhere in its step.
  bool alone = false;     // One rank does everything.
  int ops = 0;
  std::map<std::string, int> unsplit_ops;  // Those that run broadcast for want of a rule.
  std::vector<Module> modules;
  std::vector<int> step;  // The plans that were chosen with it, itself included.
  std::string summary;
  PlanSizing sizing;  // For a family of segments.

  // Only the first plan of a step has these.
  std::optional<Stopwatch> effort;
  bool searched = false;  // Otherwise it follows a cached strategy.
  std::vector<std::string> notices;
};

// Plans one job's segments, and keeps their plans. A MeshPolicy says where a step's weights are to lie, and a graph
// that differs from an earlier one only in its sizes takes that one's strategy without a search.
class Planner {
 public:
  // Without a way to measure it, kernels' scratch memory is only estimated.
  Planner(const Hardware& hardware, const Pins& pins, MeasureScratch measure_scratch = {});

  int64_t memory_limit() const { return hardware_.memory_bytes; }
  const Hardware& hardware() const { return hardware_; }
  // Takes its rates and links. The next repeating step gets a new search, and a new plan if that would gain much.
  void correct(const Hardware& corrected);
  // By rank: what the script may hold besides the plan's inputs while it runs.
  std::vector<int64_t> spare_bytes(const Planned& planned) const;
  // From then on a step that does not fit gets its smallest plan and a notice, instead of an error.
  void tolerate_shortage() { tolerates_shortage_ = true; }

  // From then on it hears the text after each pass: in a folder for each segment, and one for each step's first plan.
  using Dump = std::function<void(const std::string& folder, const std::string& file, std::string text)>;
  void dump_passes(Dump dump) { dump_ = std::move(dump); }
  // Before the first plan. They count up from 0 otherwise.
  void number_plans_from(int first) { plans_made_ = first; }

  // With a sizing it stands for a family, and each request for a plan gives the sizes.
  void add_segment(int64_t segment, const Graph& graph, Sizing sizing = {});
  // `placements` say where the inputs lie. Those that the plan needs elsewhere must be moved before it runs.
  // `held_bytes` are as in Conditions. Throws a Shortage if no plan fits.
  const Planned& plan(int64_t segment, const std::vector<Placement>& placements,
                      const std::vector<int64_t>& held_bytes = {}, const Ints& sizes = {});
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
    std::optional<SegmentFamily> family;  // Its graph is then that of the last request.
    std::vector<int> plans;
    std::vector<int> step_plans;  // Within repeating steps. The last is the only one that it uses while that fits.
  };

  PassObserver dumping_to(std::string folder) const;
  int plan_together(const std::vector<StepSegment>& segments, const std::vector<StepTrace::Link>& links,
                    const std::vector<int64_t>& held_bytes, bool repeats, const SegmentFamily* family = nullptr,
                    const Ints& sizes = {});
  int add_step(const std::vector<StepSegment>& segments, StepAnswer& answer, const std::string& summary,
               const Stopwatch& watch);
  Planned& add(SegmentPlan segment);

  Hardware hardware_;
  Rates first_rates_ = hardware_.per_second;  // By which steps are compared with earlier ones.
  Pins pins_;
  MeasureScratch measure_scratch_;
  ScratchTable scratch_;
  bool tolerates_shortage_ = false;
  bool is_corrected_ = false;  // Since the last repeating step was planned.
  std::map<int64_t, Segment> segments_;
  MeshPolicy meshes_;
  Dump dump_;
  StrategyCache strategies_;
  std::map<int, Planned> plans_;
  int plans_made_ = 0;
};

}  // namespace meshwright
