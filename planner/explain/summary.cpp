#include "planner/explain/summary.h"

#include <algorithm>
#include <iomanip>
#include <map>
#include <numeric>
#include <ranges>

#include "ops/costs.h"
#include "ops/indexing.h"
#include "ops/offloading.h"
#include "planner/explain/memory_breakdown.h"

namespace meshwright {
namespace {

constexpr size_t kRunnersUp = 4;
constexpr size_t kStagesShown = 8;
// Twice the devices can at best halve the computing. If that is less than this part of a step, they are not worth it.
constexpr double kLeastComputing = 0.3;

std::string rounded(double number) {
  return concat(std::fixed, std::setprecision(number >= 99.95 ? 0 : number >= 9.995 ? 1 : 2), number);
}
std::string percent(double part, double whole) {
  return concat(std::fixed, std::setprecision(0), 100 * part / whole, '%');
}

double runs_of(const StepAnalysis& analysis, size_t op) {
  return static_cast<double>(analysis.step.parts[analysis.step.places[op].part].runs);
}

std::string describe_work(const Decisions& decisions) {
  const StepAnalysis& analysis = *decisions.analysis;
  double total = 0;
  std::vector<std::map<std::string, double>> by_axis(decisions.candidate.axes.size());
  for (size_t op = 0; op < analysis.graph().ops.size(); ++op) {
    const double flops = runs_of(analysis, op) * static_cast<double>(analysis.flops(op));
    total += flops;
    for (size_t axis = 0; flops > 0 && axis < by_axis.size(); ++axis) {
      constexpr std::array kKinds = {"split another way", "split by batch", "split within weights",
                                     "split by position"};
      const Sbp& loop = decisions.strategy.signatures[analysis.ties.node_of[op]][axis].loop;
      by_axis[axis][loop.extent > 1 ? kKinds.at(static_cast<size_t>(analysis.classes.kind(op, loop))) : "not split"] +=
          flops;
    }
  }
  std::string text = rounded(total / 1e9) + " GFLOP";
  for (size_t axis = 0; axis < by_axis.size() && decisions.candidate.axes[axis] > 1; ++axis) {
    std::vector<std::string> parts;
    for (const auto& [how, flops] : by_axis[axis]) {
      if (flops >= total / 200) parts.push_back(percent(flops, total) + ' ' + how);
    }
    text += concat(by_axis.size() > 1 ? concat("; on axis ", axis, ' ') : ": ", join(parts));
  }
  return text;
}

std::string describe_rows(const Decisions& decisions) {
  const StepAnalysis& analysis = *decisions.analysis;
  const int64_t rows = analysis.classes.rows();
  if (rows == 0) return "no batch to divide";
  // An axis divides the batch if it does so for most of the work.
  int64_t each = rows;
  for (size_t axis = 0; axis < decisions.candidate.axes.size(); ++axis) {
    double balance = 0;
    for (size_t op = 0; op < analysis.graph().ops.size(); ++op) {
      const Sbp& loop = decisions.strategy.signatures[analysis.ties.node_of[op]][axis].loop;
      balance += static_cast<double>(analysis.classes.kind(op, loop) == FactorKind::kBatch ? analysis.flops(op)
                                                                                           : -analysis.flops(op));
    }
    if (balance > 0) each = share_of(each, decisions.candidate.axes[axis], 0).length;
  }
  const int micro_batches = decisions.candidate.chunked ? 1 : decisions.candidate.micro_batches;
  return concat(analysis.classes.batch_is_positions() ? "one, with positions: " : "", rows, " in all, ", each,
                " on a device",
                micro_batches > 1 ? concat(", ", share_of(each, micro_batches, 0).length, " in a micro-batch") : "");
}

// Recomputation, and what a causal mask hides, do not count towards the share.
std::string describe_speed(const Choice& choice, const Hardware& hardware) {
  const StepAnalysis& analysis = *choice.decisions.analysis;
  double flops = 0;
  std::vector<double> batches(analysis.step.parts.size());
  for (size_t index = 0; index < analysis.graph().ops.size(); ++index) {
    const Op& op = analysis.graph().ops[index];
    flops += runs_of(analysis, index) * needed_flops(analysis.graph(), op, analysis.flops(index));
    if (analysis.flops(index) > 0 && !op.backward) batches[analysis.step.places[index].part] = runs_of(analysis, index);
  }
  const FactorClasses& classes = analysis.classes;
  const int64_t rows = classes.batch_is_positions() ? 1 : std::max<int64_t>(classes.rows(), 1);
  const double items = std::reduce(batches.begin(), batches.end()) *
                       static_cast<double>(rows * std::max<int64_t>(classes.positions(), 1));
  const double seconds = choice.plan.time.total();
  const Rates& rates = hardware.per_second;
  const double peak = std::max({rates.peak_flops, rates.half_matmul_flops, rates.matmul_flops});
  return concat(rounded(items / seconds), classes.positions() > 0 ? " tokens" : " rows", " a second, ",
                rounded(items / seconds / hardware.ranks()), " on a device; ",
                percent(flops / seconds, peak * hardware.ranks()),
                rates.peak_flops > 0 ? " of the peak" : " of the fastest matmuls' rate");
}

// By stage: the modules with which its forward pass begins and ends, and the bytes of weights on one of its ranks.
struct StageFacts {
  std::string first;
  std::string last;
  double weight_bytes = 0;
};

std::vector<StageFacts> stage_facts(const Decisions& decisions, const CostModel& costs, double& all_weights) {
  const StepAnalysis& analysis = *decisions.analysis;
  std::vector<StageFacts> stages(decisions.candidate.stages);
  for (size_t index = 0; index < analysis.graph().ops.size(); ++index) {
    const Op& op = analysis.graph().ops[index];
    StageFacts& stage = stages[decisions.stages[index]];
    auto is_weight = [&](ValueId value) { return value != kNoValue && analysis.provenance[value].weight; };
    if (op.module >= 0 && !op.backward && analysis.classes.has_batch(index) &&
        std::ranges::any_of(op.inputs, is_weight)) {
      stage.last = analysis.graph().modules[op.module].path;
      if (stage.first.empty()) stage.first = stage.last;
    }
  }
  for (const Step::Slot& slot : analysis.step.slots) {
    if (!slot.weight) continue;
    const TensorType& type = analysis.graph().values[analysis.graph().ops[slot.first_port].outputs[0]];
    all_weights += static_cast<double>(type.bytes());
    const auto [mesh, layout] = decisions.placement(slot.first_port);
    stages[decisions.stages[slot.first_port]].weight_bytes += costs.on(mesh).bytes(type, layout, {});
  }
  return stages;
}

std::string describe_traffic(const Choice& choice, const char* each) {
  std::map<std::string, int64_t> counts;
  for (size_t part = 0; part < choice.plan.segments.size(); ++part) {
    const Plan& plan = choice.plan.segments[part].plan;
    for (const Stage& stage : plan.stages) {
      for (const Instruction& instruction : stage.instructions) {
        const auto* boxing = std::get_if<Boxing>(&instruction.action);
        if (boxing == nullptr || !communicates(boxing->kind) || crosses_tiers(boxing->kind)) continue;
        const Buffer& result = plan.buffers[boxing->conversions[0].to];
        if (result.mesh == stage.mesh)
          counts[name_of(boxing->kind)] +=
              choice.decisions.analysis->step.parts[part].runs * (result.micro_batch ? plan.micro_batches : 1);
      }
    }
  }
  std::vector<std::string> parts;
  for (const auto& [name, count] : counts) parts.push_back(concat(count, ' ', name));
  if (parts.empty()) return "nothing";
  return concat(spell_bytes(static_cast<double>(choice.plan.sent_bytes)), ' ', each, " from the busiest device; ",
                join(parts));
}

// For the stage that has most of each.
std::string describe_offloading(const Choice& choice, const char* each) {
  struct Amounts {
    double kept = 0;
    double fetched = 0;
    double sent = 0;
  };
  std::vector<Amounts> by_stage(choice.decisions.candidate.stages);
  size_t tables = 0;
  for (size_t part = 0; part < choice.plan.segments.size(); ++part) {
    const Plan& plan = choice.plan.segments[part].plan;
    const auto runs = static_cast<double>(choice.decisions.analysis->step.parts[part].runs);
    auto bytes_of = [&](BufferId id) { return static_cast<double>(plan.buffers[id].mean_bytes(plan.micro_batches)); };
    std::vector<double> kept(by_stage.size());
    for (const auto* bindings : {&plan.inputs, &plan.outputs}) {
      for (const Binding& binding : *bindings) {
        const Buffer& buffer = plan.buffers[binding.buffer];
        if (binding.kept && buffer.offloaded) kept[stage_at(plan, buffer.mesh.first)] += bytes_of(binding.buffer);
      }
    }
    for (size_t stage = 0; stage < by_stage.size(); ++stage) {
      Amounts& own = by_stage[stage];
      own.kept = std::max(own.kept, kept[stage]);
      tables = std::max(tables, ops::offloaded_tables(plan, plan.stages[stage]).size());
      for (Cursor at(plan.stages[stage], plan.micro_batches); !at.done(); at.advance()) {
        const auto* compute = std::get_if<Compute>(&at.instruction().action);
        if (compute != nullptr && ops::is<ops::RowAccess>(compute->op)) continue;
        for (const BufferId id : at.instruction().reads())
          own.fetched += plan.buffers[id].offloaded ? runs * bytes_of(id) : 0;
        for (const BufferId id : at.instruction().writes())
          own.sent += plan.buffers[id].offloaded ? runs * bytes_of(id) : 0;
      }
    }
  }
  auto most = [&](double Amounts::*amount) { return spell_bytes(std::ranges::max(by_stage, {}, amount).*amount); };
  return concat(most(&Amounts::kept), " between runs; ", most(&Amounts::fetched), " in and ", most(&Amounts::sent),
                " out ", each,
                tables > 0 ? concat("; ", tables, tables == 1 ? " table" : " tables", " behind caches") : "");
}

// Empty if there are none.
std::string describe_tables(const Decisions& decisions) {
  const StepAnalysis& analysis = *decisions.analysis;
  std::map<std::string, int> counts;
  for (const Step::Slot& slot : analysis.step.slots) {
    if (!slot.weight || analysis.tables.table_of(slot.first_port) < 0) continue;
    const Layout layout = decisions.placement(slot.first_port).layout;
    const auto split = std::ranges::find_if(layout, &Sbp::is_split);
    ++counts[split == layout.end()
                 ? "on every rank"
                 : (split->is_sole() ? "whole on one rank" : (split->dim == 0 ? "split by rows" : "split by columns"))];
  }
  std::vector<std::string> parts;
  for (const auto& [how, count] : counts) parts.push_back(concat(count, ' ', how));
  const bool routes_ids = std::ranges::any_of(analysis.ties.nodes, [&](const Ties::Node& node) {
    const Op& op = analysis.graph().ops[node.op];
    return ops::is<ops::RowAccess>(op) && routes(op, decisions.strategy.signatures[analysis.ties.node_of[node.op]][0]);
  });
  return join(parts) + (routes_ids ? "; ids are routed to their rows" : "");
}

std::string describe_contents(const Choice& choice) {
  std::vector<std::string> parts;
  for (const Contents& contents : break_down_memory(choice)) {
    if (contents.bytes >= choice.plan.peak_bytes / 200)
      parts.push_back(concat(spell_bytes(static_cast<double>(contents.bytes)), ' ', contents.kind));
  }
  return join(parts);
}

std::string describe_recomputation(const Choice& choice) {
  int ops = 0;
  for (const SegmentPlan& segment : choice.plan.segments) ops += segment.recomputed_ops;
  return ops == 0 ? "" : concat(ops, " ops of the forward pass");
}

std::string why_it_lost(const Trial& trial, const StepPlan& winner, const Hardware& hardware) {
  if (trial.peak_bytes > hardware.memory_bytes)
    return concat("needs ", spell_bytes(static_cast<double>(trial.peak_bytes)), " on a device");
  const std::array<std::pair<double, const char*>, 5> excesses = {{
      {trial.time.computing - winner.time.computing, " more computing"},
      {trial.time.communicating - winner.time.communicating, " more communicating"},
      {trial.time.idle - winner.time.idle, " more idle"},
      {trial.time.script - winner.time.script, " more to send the inputs"},
      {trial.seconds - trial.time.total() - winner.placing_seconds, " more to move what is already placed"},
  }};
  const auto [seconds, what] = std::ranges::max(excesses, {}, &std::pair<double, const char*>::first);
  if (trial.seconds < 1.005 * winner.seconds()) return "no faster";
  return concat(percent(trial.seconds - winner.seconds(), winner.seconds()), " slower, with ", spell_seconds(seconds),
                what);
}

std::string scaling_warning(const Choice& choice, const Hardware& hardware) {
  const StepAnalysis& analysis = *choice.decisions.analysis;
  const TimeSpent& time = choice.plan.time;
  if (choice.decisions.candidate.alone)
    return "more devices will not help: one alone is fastest, so the others stay idle";
  const CostModel alone(hardware, {{1}}, choice.decisions.candidate.micro_batches);
  double one_device = time.script;
  for (const Ties::Node& node : analysis.ties.nodes) {
    if (analysis.step.places[node.op].slot >= 0) continue;
    const Op& op = analysis.graph().ops[node.op];
    const Signature whole{std::vector<Sbp>(op.inputs.size()), std::vector<Sbp>(op.outputs.size())};
    const std::array signatures = {&whole};
    one_device += node.runs *
                  (analysis.step.places[node.op].micro_batch ? choice.decisions.candidate.micro_batches : 1) *
                  alone.compute(analysis, node.op, signatures);
  }
  if (hardware.ranks() > 1 && one_device < 1.1 * time.total()) {
    return concat("more devices will not help: one alone would take ", spell_seconds(one_device),
                  ", if the step fits its memory");
  }
  const double divisible = std::min(time.computing, (one_device - time.script) / hardware.ranks());
  if (divisible >= kLeastComputing * time.total()) return {};
  return concat("more devices will not help much: only ", percent(divisible, time.total()),
                " of a step is work that they would divide");
}

}  // namespace

std::string spell_seconds(double seconds) {
  return seconds < 1 ? rounded(seconds * 1e3) + " ms" : rounded(seconds) + " s";
}

std::string spell_bytes(double bytes) {
  constexpr std::array kUnits = {"KiB", "MiB", "GiB", "TiB"};
  size_t unit = 0;
  for (bytes /= 1024; bytes >= 1024 && unit + 1 < kUnits.size(); bytes /= 1024) ++unit;
  return concat(rounded(bytes), ' ', kUnits.at(unit));
}

std::vector<std::string> describe_runners_up(const Choice& choice, const Hardware& hardware) {
  std::vector<std::string> lines;
  for (const Trial& trial : choice.runners_up) {
    if (lines.size() < kRunnersUp) lines.push_back(concat(trial.name, ": ", why_it_lost(trial, choice.plan, hardware)));
  }
  return lines;
}

std::string describe_effort(const Stopwatch& watch) {
  std::vector<std::string> phases;
  for (size_t part = 0; part < watch.seconds.size(); ++part)
    phases.push_back(concat(spell_seconds(watch.seconds.at(part)), ' ', Stopwatch::kNames.at(part)));
  return join(phases);
}

std::string summarise(const Choice& choice, const Hardware& hardware, const std::vector<std::string>& runners_up,
                      const std::string& effort, const std::string& sizes, bool is_step) {
  const Decisions& decisions = choice.decisions;
  const Candidate& candidate = decisions.candidate;
  const Step& step = decisions.analysis->step;
  const StepPlan& plan = choice.plan;
  const char* each = is_step ? "a step" : "a run";
  std::ostringstream text;
  auto line = [&](const char* label) -> std::ostream& { return text << "\n  " << std::left << std::setw(12) << label; };

  text << std::ranges::count(step.places, -1, &Step::Place::slot) << " ops";
  if (step.parts.size() > 1) text << " in " << step.parts.size() << " segments";
  text << " on a mesh of " << join(candidate.axes, " x ");
  if (candidate.narrow_stages > 0) text << " or " << join(candidate.mesh(candidate.stages - 1).axes, " x ");
  if (candidate.stages > 1 && !candidate.alone) text << " for each of " << candidate.stages << " stages";
  line("layout") << decisions.name();
  double all_weights = 0;
  const std::vector<StageFacts> stages = stage_facts(decisions, CostModel(hardware, candidate.mesh(), 1), all_weights);
  for (size_t stage = 0; stage < stages.size() && stages.size() > 1 && !candidate.alone; ++stage) {
    if (stage + 1 == kStagesShown && stage + 1 < stages.size()) line("") << "...";
    if (stage + 1 >= kStagesShown && stage + 1 < stages.size()) continue;
    line(stage == 0 ? "stages" : "") << stage << " on " << candidate.mesh(static_cast<int>(stage));
    if (!stages[stage].first.empty()) text << ": " << stages[stage].first << " to " << stages[stage].last;
  }
  if (!sizes.empty()) line("sizes") << sizes;
  line("rows") << describe_rows(decisions);
  line("work") << describe_work(decisions);
  line("time") << spell_seconds(plan.time.total()) << ' ' << each << ": " << spell_seconds(plan.time.computing)
               << " computing, " << spell_seconds(plan.time.communicating) << " communicating, "
               << spell_seconds(plan.time.idle) << " idle, " << spell_seconds(plan.time.script) << " in the script";
  if (is_step) line("speed") << describe_speed(choice, hardware);
  line("memory") << spell_bytes(static_cast<double>(plan.peak_bytes)) << " of "
                 << spell_bytes(static_cast<double>(hardware.memory_bytes)) << " on the fullest device";
  line("") << describe_contents(choice);
  if (const std::string dropped = describe_recomputation(choice); !dropped.empty()) line("recomputed") << dropped;
  if (const int chunks = std::ranges::max(plan.segments | std::views::transform(&SegmentPlan::chunks)); chunks > 1)
    line("chunks") << chunks << " for each MLP or its like";
  if (decisions.memory.offloads()) line("offloaded") << describe_offloading(choice, each);
  line("weights") << spell_bytes(all_weights) << ", at most "
                  << spell_bytes(std::ranges::max(stages, {}, &StageFacts::weight_bytes).weight_bytes)
                  << " on a device";
  if (const std::string tables = describe_tables(decisions); !tables.empty()) line("tables") << tables;
  line("moved") << describe_traffic(choice, each);
  for (size_t place = 0; place < runners_up.size(); ++place) line(place == 0 ? "runners-up" : "") << runners_up[place];
  line("planning") << effort;
  if (const std::string warning = scaling_warning(choice, hardware); !warning.empty()) line("warning") << warning;
  return text.str();
}

}  // namespace meshwright
