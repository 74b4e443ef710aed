#include "autoparallel/analysis/tables.h"

#include <algorithm>
#include <functional>
#include <map>
#include <numeric>

#include "base/disjoint_sets.h"
#include "ops/indexing.h"
#include "ops/layouts.h"

namespace meshwright {
namespace {

// The fullest rank may have so many times the mean, of the memory and of the work.
constexpr double kMostImbalance = 1.25;
constexpr int kUnknown = -2;

// It has no arithmetic to speak of, and no result that is a single number.
bool is_light(const Step& step, const RefinedRules& refined, size_t index) {
  const Op& op = step.graph.ops[index];
  auto has_rows = [&](ValueId value) {
    return value != kNoValue && step.graph.values[value].rank() > 0 && step.graph.values[value].elements() > 0;
  };
  return refined.rules[index] && refined.rules[index]->flops == 0 && !ops::is<ops::Pin>(op) && !op.outputs.empty() &&
         std::ranges::all_of(op.outputs, has_rows);
}

// Sets of values: a table's versions, with those of the states from whose rows its update is made.
DisjointSets find_versions(const Step& step, const RefinedRules& refined) {
  const Graph& graph = step.graph;
  DisjointSets sets;
  for (size_t value = 0; value < graph.values.size(); ++value) sets.add();
  std::vector<bool> is_taken(graph.values.size());
  for (size_t index = 0; index < graph.ops.size(); ++index) {
    const Op& op = graph.ops[index];
    if (const int slot = step.places[index].slot; slot >= 0) {
      sets.unite(op.outputs[0], graph.ops[step.slots[slot].first_port].outputs[0]);
      if (!op.inputs.empty()) sets.unite(op.outputs[0], op.inputs[0]);
    } else if (is_light(step, refined, index)) {
      const bool adds = ops::is<ops::AddListedRows>(op);
      is_taken[op.outputs[0]] = ops::is<ops::TakeListedRows>(op);
      if (adds || is_taken[op.outputs[0]]) sets.unite(op.outputs[0], op.inputs[0]);
      for (const ValueId value : op.inputs) {
        if (value == kNoValue || !is_taken[value]) continue;
        sets.unite(op.outputs[0], value);
        is_taken[op.outputs[0]] = !adds;
      }
    }
  }
  return sets;
}

bool shows_sparse_table(const Op& op, const std::vector<Provenance>& provenance) {
  const std::optional<ops::Embedding> lookup = ops::as<ops::Embedding>(op);
  return (ops::is<ops::AddListedRows>(op) || (lookup && lookup->has_sparse_gradient())) &&
         provenance[op.inputs[0]].weight;
}

// Where the first says nothing yet, or both agree.
void merge_label(int& label, int other) { label = label == kUnknown || label == other ? other : -1; }

}  // namespace

Tables::Tables(const Step& step, const RefinedRules& refined, const std::vector<Provenance>& provenance)
    : table_of_(step.graph.ops.size(), -1) {
  const Graph& graph = step.graph;
  auto shows_table = [&](const Op& op) { return shows_sparse_table(op, provenance); };
  if (std::ranges::none_of(graph.ops, shows_table)) return;
  DisjointSets sets = find_versions(step, refined);
  std::map<int, int> numbers;
  for (size_t index = 0; index < graph.ops.size(); ++index) {
    const Op& op = graph.ops[index];
    if (!shows_table(op) || !is_light(step, refined, index)) continue;
    const auto [entry, added] = numbers.try_emplace(sets.find(op.inputs[0]), tables_.size());
    if (added) tables_.push_back({{static_cast<double>(graph.values[op.inputs[0]].bytes())}});
    tables_[entry->second].load.row_bytes += static_cast<double>(graph.values[ops::RowAccess{{op}}.rows()].bytes());
  }
  for (size_t index = 0; index < graph.ops.size(); ++index) {
    const Op& op = graph.ops[index];
    const int slot = step.places[index].slot;
    if (slot < 0 && !is_light(step, refined, index)) continue;
    const auto found = numbers.find(sets.find(ops::is<ops::RowAccess>(op) ? op.inputs[0] : op.outputs[0]));
    if (found == numbers.end()) continue;
    table_of_[index] = found->second;
    if (slot >= 0 && step.slots[slot].weight) tables_[found->second].now = step.slots[slot].now;
  }
  spread_forwards(step, refined, provenance);
  spread_backwards(step, refined, provenance);
}

// To the ops that depend on no weight but the one table.
void Tables::spread_forwards(const Step& step, const RefinedRules& refined, const std::vector<Provenance>& provenance) {
  for (size_t index = 0; index < table_of_.size(); ++index) {
    if (table_of_[index] >= 0 || step.places[index].slot >= 0 || !is_light(step, refined, index)) continue;
    int label = kUnknown;
    for (const ValueId value : step.graph.ops[index].inputs) {
      if (value != kNoValue && provenance[value].from_weight) merge_label(label, table_of_[provenance[value].maker]);
    }
    table_of_[index] = std::max(label, -1);
  }
}

// To those whose results only that table's ops use. An output goes with its maker, and a slot with its first port.
void Tables::spread_backwards(const Step& step, const RefinedRules& refined,
                              const std::vector<Provenance>& provenance) {
  std::vector<int> of_users(table_of_.size(), kUnknown);
  auto is_output = [&](size_t index) { return step.places[index].slot >= 0 && !step.places[index].is_input; };
  for (size_t index = table_of_.size(); index-- > 0;) {
    if (table_of_[index] < 0 && is_output(index)) continue;
    if (table_of_[index] < 0 && is_light(step, refined, index)) table_of_[index] = std::max(of_users[index], -1);
    for (const ValueId value : step.graph.ops[index].inputs) {
      if (value != kNoValue) merge_label(of_users[provenance[value].maker], table_of_[index]);
    }
  }
  for (size_t index = 0; index < table_of_.size(); ++index) {
    if (table_of_[index] < 0 && is_output(index))
      table_of_[index] = table_of_[provenance[step.graph.ops[index].inputs[0]].maker];
  }
}

// Each goes to the emptiest rank, from the largest on. While that is too uneven, the largest is left to be split.
std::vector<int> Tables::deal(const Mesh& mesh) const {
  std::vector<int> places(tables_.size(), -1);
  if (mesh.axes.size() > 1 || mesh.ranks() == 1 || mesh.ranks() > INT16_MAX) return places;
  Load all;
  for (const Table& table : tables_) all += table.load;
  auto share = [&](const Load& load) { return load.bytes / all.bytes + load.row_bytes / all.row_bytes; };
  std::vector<Load> placed(mesh.ranks());
  std::vector<size_t> free;
  for (size_t table = 0; table < tables_.size(); ++table) {
    const Placement& now = tables_[table].now;
    if (now.mesh == mesh && now.layout[0].is_sole()) {
      placed[places[table] = now.layout[0].sole] += tables_[table].load;
    } else {
      free.push_back(table);
    }
  }
  std::ranges::stable_sort(free, std::greater(), [&](size_t table) { return share(tables_[table].load); });
  for (std::span left(free); !left.empty(); left = left.subspan(1)) {
    std::vector<Load> loads = placed;
    for (const size_t table : left) {
      places[table] = static_cast<int>(std::ranges::min_element(loads, {}, share) - loads.begin());
      loads[places[table]] += tables_[table].load;
    }
    auto is_even = [&](double Load::*part) {
      const double sum = std::transform_reduce(loads.begin(), loads.end(), 0.0, std::plus(), std::mem_fn(part));
      return std::ranges::max(loads, {}, part).*part * mesh.ranks() <= kMostImbalance * sum;
    };
    if (is_even(&Load::bytes) && is_even(&Load::row_bytes)) break;
    places[left.front()] = -1;
  }
  return places;
}

}  // namespace meshwright
