#include "planner/summary.h"

#include <algorithm>
#include <iomanip>

#include "autoparallel/factor_classes.h"

namespace meshwright {
namespace {

int64_t local_bytes(const Program& program, BufferId buffer) {
  return TensorType{program.buffers[buffer].type.dtype, program.local_shape(buffer)}.bytes();
}

// A view owns no memory, but keeps that of its source alive.
int64_t peak_bytes(const Program& program, const Analysis& analysis) {
  std::vector<BufferId> owner(program.buffers.size());
  std::vector<int> holders(program.buffers.size());
  int64_t live = 0;
  auto hold = [&](BufferId buffer, BufferId memory) {
    owner[buffer] = memory;
    if (holders[memory]++ == 0) live += local_bytes(program, memory);
  };
  for (const Binding& input : program.inputs) hold(input.buffer, input.buffer);
  int64_t peak = live;
  auto rule = analysis.rules.begin();
  for (const Instruction& instruction : program.instructions) {
    const auto* compute = std::get_if<Compute>(&instruction.action);
    const bool view = compute != nullptr && *rule && (*rule)->view;
    if (compute != nullptr) ++rule;
    for (const BufferId buffer : instruction.writes()) hold(buffer, view ? owner[compute->op.inputs[0]] : buffer);
    peak = std::max(peak, live);
    for (const BufferId buffer : instruction.dying) {
      if (--holders[owner[buffer]] == 0) live -= local_bytes(program, owner[buffer]);
    }
  }
  return peak;
}

std::string mebibytes(int64_t bytes) {
  return concat(std::fixed, std::setprecision(1), static_cast<double>(bytes) / (1 << 20), " MiB");
}

std::string describe_work(const Graph& graph, const Analysis& analysis, const Strategy& strategy, int ranks) {
  const FactorClasses classes(graph, analysis);
  if (!classes.has_work()) return {};
  const std::optional<int> batch = classes.batch(ranks);
  std::map<std::string, double> flops;
  double total = 0;
  for (size_t op = 0; op < graph.ops.size(); ++op) {
    if (!analysis.rules[op] || analysis.rules[op]->flops == 0) continue;
    const std::optional<int> split = classes.of(graph.ops[op], strategy.signatures[op]);
    const char* how = "split another way";
    if (!split) {
      how = "not split";
    } else if (split == batch) {
      how = "split by batch";
    } else if (classes.indexes_weight(*split)) {
      how = "split within weights";
    }
    flops[how] += static_cast<double>(analysis.rules[op]->flops);
    total += static_cast<double>(analysis.rules[op]->flops);
  }
  std::vector<std::string> parts;
  for (const auto& [how, part] : flops) {
    parts.push_back(concat(std::fixed, std::setprecision(0), 100 * part / total, "% ", how));
  }
  return concat(std::setprecision(3), total / 1e9, " GFLOP: ", join(parts));
}

std::string describe_weights(const Program& program) {
  int64_t whole = 0;
  int64_t local = 0;
  for (const Binding& input : program.inputs) {
    if (!input.weight) continue;
    whole += program.buffers[input.buffer].type.bytes();
    local += local_bytes(program, input.buffer);
  }
  return concat(mebibytes(whole), ", at most ", mebibytes(local), " on a rank");
}

std::string describe_collectives(const Program& program) {
  std::map<std::string, std::pair<int, int64_t>> totals;
  for (const Instruction& instruction : program.instructions) {
    const auto* boxing = std::get_if<Boxing>(&instruction.action);
    if (boxing == nullptr || !communicates(boxing->kind)) continue;
    auto& [count, bytes] = totals[name_of(boxing->kind)];
    ++count;
    for (const BufferId buffer : instruction.reads()) bytes += program.buffers[buffer].type.bytes();
  }
  std::vector<std::string> parts;
  for (const auto& [name, total] : totals) {
    parts.push_back(concat(total.first, ' ', name, " (", mebibytes(total.second), ')'));
  }
  return parts.empty() ? "none" : join(parts);
}

}  // namespace

PlanSummary summarise(const Graph& graph, const Analysis& analysis, const Strategy& strategy, const Plan& plan,
                      const CostModel& costs) {
  const Program& fullest = plan.front();
  PlanSummary summary{static_cast<int>(graph.ops.size()), 0, peak_bytes(fullest, analysis)};
  for (size_t op = 0; op < graph.ops.size(); ++op) {
    summary.predicted_seconds += costs.compute(graph, graph.ops[op], analysis.rules[op], strategy.signatures[op]);
    if (!analysis.rules[op] && plan.size() > 1) ++summary.unsplit_ops[graph.ops[op].name];
  }
  for (const Instruction& instruction : fullest.instructions) {
    const auto* boxing = std::get_if<Boxing>(&instruction.action);
    if (boxing == nullptr) continue;
    for (const auto& [from, to] : boxing->conversions) {
      const Buffer& source = fullest.buffers[from];
      summary.predicted_seconds += costs.boxing(source.type, source.layout[0], fullest.buffers[to].layout[0]);
      ++summary.conversions[name_of(boxing->kind)];
    }
  }
  if (const std::string work = describe_work(graph, analysis, strategy, costs.ranks()); !work.empty()) {
    summary.text =
        concat(summary.ops, " ops on a mesh of ", plan.size(), "\n  work         ", work, "\n  weights      ",
               describe_weights(fullest), "\n  collectives  ", describe_collectives(fullest));
  }
  return summary;
}

}  // namespace meshwright
