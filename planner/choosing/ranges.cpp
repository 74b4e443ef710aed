#include "planner/choosing/ranges.h"

#include <algorithm>
#include <cmath>
#include <set>

#include <map>
#include <numeric>
#include "ops/layouts.h"
#include "planner/choosing/passes.h"
#include "planner/verify/verify.h"

namespace meshwright {
namespace {

// Of the bound over the largest size so far. The first is taken whose plan is not too large.
constexpr std::array kHeadrooms = {16.0, 4.0, 2.0, 1.25, 1.0};
constexpr size_t kSamples = 3;
constexpr int64_t kMostGrowth = 2;  // Of the peak.
constexpr int kMostMisfits = 2;     // A pass may have changed its mind at a threshold between the samples.
constexpr double kMostSlowdown = 32;
constexpr double kNegligibleSeconds = 1;
constexpr int64_t kNegligibleBytes = int64_t{64} << 20;

bool is_prime(int64_t number) {
  for (int64_t divisor = 2; divisor * divisor <= number; ++divisor) {
    if (number % divisor == 0) return false;
  }
  return true;
}

bool is_dimension(const Sizing::Formula& formula) { return formula.most != INT64_MAX; }

// The upper bound, and two samples just above it. Each dimension is a prime that divides no other, so that the plans
// count on no accident, such as an even split. No two sizes have the same values.
std::vector<Ints> samples_for(const SegmentFamily& family, const Ints& sizes, double headroom) {
  Graph graph = family.recorded;
  const Numbers numbers(graph);
  for (const Sizing::Use& use : family.sizing.uses) numbers.set(use.place, 0);
  std::set<int64_t> taken = {2};
  for (const TensorType& type : graph.values) taken.insert(type.shape.begin(), type.shape.end());
  taken.erase(0);
  std::vector<Ints> samples(kSamples, sizes);
  for (size_t number = 0; number < kSamples; ++number) {
    for (const Sizing::Formula& formula : family.sizing.formulas) {
      if (formula.size < 0) continue;
      int64_t& size = samples[number].at(formula.size);
      if (!is_dimension(formula)) {
        size += static_cast<int64_t>(number * number) * (1 + formula.size);
        continue;
      }
      size = std::llround(headroom * static_cast<double>(std::max(size, formula.most)));
      while (!is_prime(size) || std::ranges::any_of(taken, [&](int64_t other) { return other % size == 0; })) ++size;
      taken.insert(size);
    }
  }
  return samples;
}

class Lowerer {
 public:
  Lowerer(const SegmentFamily& family, const StepAnswer& exact, const StepQuestion& question, Stopwatch& watch)
      : family_(family),
        exact_(exact),
        question_(question),
        strategy_(*exact.space, exact.choice.decisions),
        watch_(watch) {}

  std::optional<StepPlan> at(const Ints& sizes, bool measures = false) const {
    const std::optional<Graph> graph = family_.member(sizes);
    if (!graph) return std::nullopt;
    std::vector<StepSegment> segments = {{&*graph, 1, exact_.choice.plan.segments.at(0).inputs}};
    const Graph& given = *question_.segments.at(0).graph;
    for (size_t index = 0; index < given.inputs.size(); ++index) {
      Placement& placement = segments[0].placements[index];
      auto is_resized = [&](const Sbp& state) {
        return state.is_split() && given.values[given.inputs[index].value].shape[state.dim] !=
                                       graph->values[graph->inputs[index].value].shape[state.dim];
      };
      if (!question_.segments[0].placements[index].resident() || std::ranges::any_of(placement.layout, is_resized))
        placement = {};
    }
    Conditions conditions = question_.conditions;
    conditions.sizes_vary = true;
    StepQuestion question{segments, question_.links, conditions, exact_.choice.decisions.candidate};
    if (measures) question.measure_scratch = question_.measure_scratch;
    return follow(join_segments(segments, {}), strategy_, question, watch_);
  }

 private:
  const SegmentFamily& family_;
  const StepAnswer& exact_;
  const StepQuestion& question_;
  CachedStrategy strategy_;
  Stopwatch& watch_;
};

// A rule may find factors that some sizes have by accident, as that of cat does. Those that stay whole make no
// difference.
void drop_whole_loops(Compute& compute) {
  Buffer& loops = compute.loops;
  Shape kept;
  std::map<int, int> numbers;
  auto keep = [&](int& factor) {
    const auto [entry, added] = numbers.try_emplace(factor, kept.size());
    if (added) kept.push_back(loops.type.shape.at(factor));
    factor = entry->second;
  };
  for (Sbp& state : loops.layout) {
    if (state.is_split()) keep(state.dim);
  }
  if (loops.micro_batch && loops.micro_batch->is_split()) keep(loops.micro_batch->dim);
  for (SizeArg& size : compute.size_args) keep(size.factor);
  loops.type.shape = std::move(kept);
}

Plan with_one_stage(const Plan& plan, size_t stage) {
  return {plan.micro_batches, plan.buffers, plan.inputs, {plan.stages[stage]}, plan.outputs};
}

// What must be the same at all sizes. The arena and the order of sends are those of the bound. An input has only the
// bytes of its true size, so whatever takes its memory over must do so at any size.
Plan outline_of(Plan plan) {
  Numbers(plan).take();
  for (Buffer& buffer : plan.buffers) {
    const auto stage =
        std::ranges::find_if(plan.stages, [&](const Stage& each) { return each.mesh.contains(buffer.mesh.first); });
    buffer.strides.clear();
    if (buffer.block >= 0) buffer.block = stage->blocks.at(buffer.block).input;
  }
  for (Stage& stage : plan.stages) {
    stage = {stage.mesh, std::move(stage.instructions), std::move(stage.passes)};
    for (Instruction& instruction : stage.instructions) {
      if (auto* compute = std::get_if<Compute>(&instruction.action)) compute->seconds = 0;
      if (auto* boxing = std::get_if<Boxing>(&instruction.action)) boxing->scratch_block = -1;
    }
  }
  return plan;
}

// The numbers on which a buffer's pieces depend, each with the least at which every rank and micro-batch has a share.
// Each is a formula, so that a split which is possible at the samples is so at any size.
void list_factors(const Buffer& buffer, int micro_batches, Ints& factors, Ints& least) {
  auto add = [&](int64_t factor, int64_t takers) { factors.push_back(factor), least.push_back(takers); };
  for (const int64_t size : buffer.type.shape) add(size, 1);
  Layout states = buffer.layout;
  states.push_back(buffer.micro_batch.value_or(Sbp()));
  for (const Sbp& state : states) {
    if (!state.is_split()) continue;
    int64_t takers = state == states.back() ? micro_batches : 1;
    for (size_t axis = 0; axis < buffer.layout.size(); ++axis)
      takers *= states[axis] == state ? buffer.mesh.axes[axis] : 1;
    add(state.outer, 1);
    add(state.extent, takers);
    add(buffer.type.shape[state.dim] / std::max<int64_t>(state.outer * state.extent, 1), 1);
  }
}

// No script will ever confirm it, and with a free constant three samples may agree by chance. The passes only multiply
// sizes, but for a variance, which takes its correction off a count.
bool is_plausible(const Sizing::Formula& formula) { return formula.plus < 0 && std::abs(formula.constant) <= 1; }

// Other rules rest on sizes being equal, which the formulas prove. That of an arbitrary view rests on one being
// smaller.
bool splits_arbitrary_view(const Plan& plan) {
  return std::ranges::any_of(plan.stages, [](const Stage& stage) {
    return std::ranges::any_of(stage.instructions, [](const Instruction& instruction) {
      const auto* compute = std::get_if<Compute>(&instruction.action);
      if (compute == nullptr || !(ops::is<ops::Strided>(compute->op) || ops::is<ops::StridedScatter>(compute->op)))
        return false;
      return std::ranges::any_of(compute->loops.layout, &Sbp::is_split) ||
             compute->loops.micro_batch.value_or(Sbp()).is_split();
    });
  });
}

class PlanFit {
 public:
  PlanFit(const Sizing& graph, const std::vector<Ints>& samples, std::vector<SegmentPlan> plans)
      : fit_(graph, samples), plans_(std::move(plans)) {
    for (SegmentPlan& each : plans_) {
      for (Stage& stage : each.plan.stages) {
        for (Instruction& instruction : stage.instructions) {
          if (auto* compute = std::get_if<Compute>(&instruction.action)) drop_whole_loops(*compute);
        }
      }
    }
    const Ints at_bound = graph.evaluate(samples[0]).value();
    for (size_t index = 0; index < at_bound.size(); ++index) {
      if (is_dimension(fit_.formulas[index])) fit_.formulas[index].most = at_bound[index];
    }
  }

  std::optional<PlanSizing> run() {
    const Plan outline = outline_of(plans_[0].plan);
    auto differs = [&](const SegmentPlan& each) { return outline_of(each.plan) != outline; };
    if (splits_arbitrary_view(outline)) return std::nullopt;
    if (std::any_of(plans_.begin() + 1, plans_.end(), differs) || !bound_factors()) return std::nullopt;
    PlanSizing sizing{.stages = std::vector<Sizing>(outline.stages.size())};
    bool fits =
        explain(sizing.placements, [](SegmentPlan& each) { return Numbers(each.inputs, each.outputs).values(); });
    for (size_t stage = 0; stage < sizing.stages.size(); ++stage) {
      fits = fits && explain(sizing.stages[stage], [&](SegmentPlan& each) {
               Plan alone = with_one_stage(each.plan, stage);
               return Numbers(alone).values();
             });
    }
    return fits ? std::optional(std::move(sizing)) : std::nullopt;
  }

  SegmentPlan& at_bound() { return plans_[0]; }

 private:
  template <class List>
  bool explain(Sizing& sizing, List list) {
    std::vector<Ints> samples;
    for (SegmentPlan& each : plans_) samples.push_back(list(each));
    if (std::ranges::any_of(samples, [&](const Ints& each) { return each.size() != samples[0].size(); })) return false;
    for (size_t place = 0; place < samples[0].size(); ++place) {
      const std::optional<Ints> seen = differences_at(samples, place);
      if (!seen) continue;
      const size_t known = fit_.formulas.size();
      const std::optional<int> formula = fit_.explain(*seen, SizeFit::Form::kGrowing);
      if (!formula || (fit_.formulas.size() > known && !is_plausible(fit_.formulas.back()))) return false;
      sizing.uses.push_back({place, *formula});
    }
    sizing.formulas = fit_.formulas;
    return true;
  }

  bool bound_factors() {
    std::vector<Ints> least;
    std::vector<Ints> factors;
    Sizing sizing;
    const bool fits = explain(sizing, [&](const SegmentPlan& each) {
      auto add = [&, &own = factors.emplace_back(), &own_least = least.emplace_back()](const Buffer& buffer) {
        list_factors(buffer, each.plan.micro_batches, own, own_least);
      };
      std::ranges::for_each(each.plan.buffers, add);
      for (const Stage& stage : each.plan.stages) {
        for (const Instruction& instruction : stage.instructions) {
          if (const auto* compute = std::get_if<Compute>(&instruction.action)) add(compute->loops);
        }
      }
      return factors.back();
    });
    for (const auto& [place, index] : sizing.uses) {
      Sizing::Formula& formula = fit_.formulas[index];
      formula.least = std::max(formula.least, least[0][place]);
      formula.most = std::min(formula.most, factors[0][place]);
    }
    return fits;
  }

  SizeFit fit_;
  std::vector<SegmentPlan> plans_;
};

// It throws for an invalid plan, as it would for any other.
void verify_at(const Ints& sizes, Plan plan, const PlanSizing& sizing) {
  for (size_t stage = 0; stage < plan.stages.size(); ++stage) {
    Plan alone = with_one_stage(plan, stage);
    sizing.stages[stage].apply(sizes, Numbers(alone));
    plan.buffers = std::move(alone.buffers);
    plan.stages[stage] = std::move(alone.stages[0]);
  }
  verify_layouts(plan);
}

}  // namespace

std::optional<Graph> SegmentFamily::member(const Ints& sizes) const {
  if (!sizing.evaluate(sizes)) return std::nullopt;
  Graph graph = recorded;
  sizing.apply(sizes, Numbers(graph));
  // The script's formulas are only known to hold at the sizes that it has run.
  for (const TensorType& type : graph.values) {
    auto times = [](double count, int64_t size) { return size < 0 ? INFINITY : count * static_cast<double>(size); };
    if (!(std::accumulate(type.shape.begin(), type.shape.end(), 1.0, times) < 0x1p48)) return std::nullopt;
  }
  for (const Op& op : graph.ops) {
    if (ops::is<ops::Reshape>(op) &&
        graph.values[op.inputs.at(0)].elements() != graph.values[op.outputs.at(0)].elements())
      return std::nullopt;
  }
  run_graph_passes(graph, {});
  return graph;
}

PlanSizing PlanSizing::only_for(const Ints& sizes) {
  PlanSizing sizing;
  for (int index = 0; index < std::ssize(sizes); ++index)
    sizing.placements.formulas.push_back({.size = index, .least = sizes[index], .most = sizes[index]});
  return sizing;
}

std::string PlanSizing::describe(const Ints& sizes) const {
  std::vector<std::string> parts;
  for (const Sizing::Formula& formula : placements.formulas) {
    if (formula.size >= 0 && is_dimension(formula))
      parts.push_back(concat(sizes.at(formula.size), " now, up to ", formula.most));
  }
  return parts.empty() ? "any offsets" : join(parts, "; ");
}

std::optional<RangedPlan> plan_for_range(const SegmentFamily& family, const Ints& sizes, const StepAnswer& exact,
                                         const StepQuestion& question, Stopwatch& watch) {
  const Lowerer lowerer(family, exact, question, watch);
  const StepPlan& model = exact.choice.plan;
  const int64_t most_bytes =
      std::min(std::max(kMostGrowth * model.peak_bytes, kNegligibleBytes), question.conditions.usable_bytes());
  const double most_seconds = std::max(kMostSlowdown * model.time.total(), kNegligibleSeconds);
  auto suits = [&](const std::optional<StepPlan>& plan) {
    if (!plan || plan->peak_bytes > most_bytes || plan->time.total() > most_seconds) return false;
    // Room for larger sizes must not slow down the present ones.
    return plan->segments[0].recomputed_ops <= model.segments[0].recomputed_ops || question.conditions.pins.random_plan;
  };
  int misfits = 0;
  for (const double headroom : kHeadrooms) {
    const std::vector<Ints> samples = samples_for(family, sizes, headroom);
    // Measuring the kernels' scratch memory runs them at the bound, so that waits until the bound looks good.
    std::optional<StepPlan> lowered = lowerer.at(samples[0]);
    if (suits(lowered) && is_near_limit(*lowered, question.conditions)) lowered = lowerer.at(samples[0], true);
    if (!suits(lowered)) continue;
    std::vector<SegmentPlan> plans;
    while (lowered) {
      plans.push_back(std::move(lowered->segments[0]));
      lowered = plans.size() < kSamples ? lowerer.at(samples[plans.size()]) : std::nullopt;
    }
    if (plans.size() < kSamples) continue;
    PlanFit fit(family.sizing, samples, std::move(plans));
    std::optional<PlanSizing> sizing = fit.run();
    watch.lap(Stopwatch::kLowering);
    if (!sizing && ++misfits < kMostMisfits) continue;
    if (!sizing || !sizing->placements.covers(sizes)) break;
    verify_at(sizes, fit.at_bound().plan, *sizing);
    // The report compares it with the runs' times.
    fit.at_bound().forecast = model.segments[0].forecast;
    return RangedPlan{std::move(fit.at_bound()), std::move(*sizing)};
  }
  return std::nullopt;
}

}  // namespace meshwright
