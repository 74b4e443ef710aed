#include "autoparallel/analysis/ties.h"

#include <algorithm>
#include <bit>
#include <map>
#include <set>
#include <unordered_map>

#include "base/overloaded.h"

namespace meshwright {
namespace {

// Equal for the modules that differ only in which of a list of blocks holds them. Plain layers in a row stay apart, as
// they may well do best by alternating, such as by columns and then by rows.
std::vector<int> layer_kinds(const std::vector<Module>& modules) {
  std::set<std::string> holders;
  for (const Module& module : modules) {
    for (size_t dot = module.path.find('.'); dot != std::string::npos; dot = module.path.find('.', dot + 1)) {
      holders.insert(module.path.substr(0, dot));
    }
  }
  std::map<std::string, int> numbers;
  std::vector<int> kinds;
  for (const Module& module : modules) {
    std::string path = module.path;
    for (size_t start = 0; start < path.size();) {
      const size_t end = std::min(path.find('.', start), path.size());
      if (end > start && path.find_first_not_of("0123456789", start) >= end && holders.contains(path.substr(0, end))) {
        path.replace(start, end - start, 1, '*');
        break;
      }
      start = end + 1;
    }
    kinds.push_back(numbers.try_emplace(path, numbers.size()).first->second);
  }
  return kinds;
}

// Numbers the distinct lists of facts.
class Likeness {
 public:
  Likeness& operator<<(int64_t fact) {
    facts_.append(reinterpret_cast<const char*>(&fact), sizeof fact);
    return *this;
  }
  Likeness& operator<<(const std::string& text) {
    facts_.append(text).push_back('\0');
    return *this;
  }
  Likeness& operator<<(const Sbp& state) {
    return *this << static_cast<int>(state.kind) << static_cast<int>(state.reduction) << state.sole << state.dim
                 << state.outer << state.extent;
  }
  template <class Item>
  Likeness& operator<<(const std::vector<Item>& items) {
    for (const Item& item : items) *this << item;
    return *this << -1;
  }

  int finish() {
    const int number = numbers_.try_emplace(facts_, numbers_.size()).first->second;
    facts_.clear();
    return number;
  }

 private:
  std::string facts_;
  std::unordered_map<std::string, int> numbers_;
};

// Everything that an op's options and costs depend on.
void describe(Likeness& like, const Step& step, const RefinedRules& refined, const std::vector<Provenance>& provenance,
              const FactorClasses& classes, size_t index) {
  const Op& op = step.graph.ops[index];
  const Step::Place& place = step.places[index];
  like << op.name.text() << int{op.backward} << place.part << int{place.micro_batch.has_value()}
       << place.micro_batch.value_or(Sbp());
  for (const Arg& arg : op.args) {
    like << static_cast<int>(arg.index());
    std::visit(Overloaded{[&](bool flag) { like << int{flag}; }, [&](int64_t number) { like << number; },
                          [&](double number) { like << std::bit_cast<int64_t>(number); },
                          [&](const Ints& list) { like << list; }, [](const auto&) {}},
               arg);
  }
  for (const auto* values : {&op.inputs, &op.outputs}) {
    for (const ValueId value : *values) {
      if (value == kNoValue) {
        like << -2;
        continue;
      }
      const TensorType& type = step.graph.values[value];
      like << static_cast<int>(type.dtype) << type.shape << int{provenance[value].weight}
           << step.micro_batches[value].value_or(Sbp());
    }
  }
  like << refined.cuts.factors[index];
  for (const FactorClasses::Loop& loop : classes.loops(index)) like << static_cast<int>(loop.kind);
  if (place.slot < 0) return;
  const Step::Slot& slot = step.slots[place.slot];
  for (const bool flag : {slot.upload, slot.read, slot.written, slot.stays, slot.fixed, slot.gradient})
    like << int{flag};
  like << refined.cuts.dims[op.outputs[0]] << slot.now.layout << slot.now.mesh.axes;
}

void find_flows(const Step& step, const RefinedRules& refined, const std::vector<Provenance>& provenance, Ties& ties) {
  const Graph& graph = step.graph;
  std::vector<std::vector<Ties::End>> uses(graph.values.size());
  std::vector<bool> used_in_backward(graph.values.size());
  std::vector<bool> used_outside(graph.values.size());
  for (size_t index = graph.ops.size(); index-- > 0;) {
    const Op& op = graph.ops[index];
    const Step::Place& place = step.places[index];
    if (place.is_input) continue;  // It is tied to the port that it reads.
    const bool is_view = place.slot < 0 && refined.rules[index] && refined.rules[index]->view;
    for (int operand = 0; operand < std::ssize(op.inputs); ++operand) {
      const ValueId value = op.inputs[operand];
      if (value == kNoValue) continue;
      uses[value].push_back({ties.node_of[index], operand});
      if (op.backward || (is_view && used_in_backward[op.outputs[0]])) used_in_backward[value] = true;
      if (!op.backward || (is_view && used_outside[op.outputs[0]])) used_outside[value] = true;
    }
  }

  std::map<std::vector<Ties::End>, size_t> numbers;
  for (size_t index = 0; index < graph.ops.size(); ++index) {
    const Op& op = graph.ops[index];
    for (int operand = 0; operand < std::ssize(op.outputs); ++operand) {
      const ValueId value = op.outputs[operand];
      if (value == kNoValue || uses[value].empty()) continue;
      std::vector<Ties::End>& ends = uses[value];
      std::ranges::sort(ends);
      ends.erase(std::unique(ends.begin(), ends.end()), ends.end());
      const Ties::End source{ties.node_of[index], operand};
      std::vector<Ties::End> key = ends;
      key.push_back(source);
      const auto [entry, added] = numbers.try_emplace(std::move(key), ties.flows.size());
      if (added)
        ties.flows.push_back(
            {value, source, ends, 0, 0, provenance[value].from_gradient && op.backward && used_outside[value]});
      Ties::Flow& flow = ties.flows[entry->second];
      flow.runs += static_cast<double>(step.parts[step.places[index].part].runs);
      const bool owns = step.places[index].slot < 0 && !(refined.rules[index] && refined.rules[index]->view);
      if (owns && !op.backward && used_in_backward[value]) ++flow.saved;
    }
  }
}

}  // namespace

std::vector<int> owning_modules(const Step& step, const std::vector<Provenance>& provenance) {
  const Graph& graph = step.graph;
  std::vector<int> modules;
  for (const Op& op : graph.ops) modules.push_back(op.module);
  auto from_users = [&](bool only_weights) {
    for (size_t index = graph.ops.size(); index-- > 0;) {
      for (const ValueId value : graph.ops[index].inputs) {
        if (value == kNoValue || (only_weights && !provenance[value].weight)) continue;
        int& module = modules[provenance[value].maker];
        if (module < 0) module = modules[index];
      }
    }
  };
  from_users(true);
  for (size_t index = 0; index < graph.ops.size(); ++index) {
    const Op& op = graph.ops[index];
    for (const ValueId value : op.inputs) {
      if (modules[index] >= 0) break;
      // A small operand, such as the norm by which all gradients are clipped, says nothing of the op.
      const bool telling = value != kNoValue && !op.outputs.empty() && op.outputs[0] != kNoValue &&
                           graph.values[value].elements() >= graph.values[op.outputs[0]].elements();
      if (telling) modules[index] = modules[provenance[value].maker];
    }
  }
  from_users(false);
  return modules;
}

Ties find_ties(const Step& step, const RefinedRules& refined, const std::vector<Provenance>& provenance,
               const FactorClasses& classes, const Tables& tables, bool repeated_layers) {
  const std::vector<int> modules = owning_modules(step, provenance);
  const std::vector<int> kinds = layer_kinds(step.graph.modules);
  Likeness like;
  std::map<std::pair<int, int>, int> seen;  // By module and likeness.
  std::map<std::array<int, 3>, int> nodes;  // By kind of layer, likeness, and how many like it came before.
  Ties ties;
  for (int index = 0; index < std::ssize(step.graph.ops); ++index) {
    const Step::Place& place = step.places[index];
    const int first = place.slot < 0 ? index : step.slots[place.slot].first_port;
    int node = first < index ? ties.node_of[first] : static_cast<int>(ties.nodes.size());
    if (first == index && repeated_layers && modules[index] >= 0 && tables.table_of(index) < 0) {
      describe(like, step, refined, provenance, classes, index);
      const int likeness = like.finish();
      node =
          nodes.try_emplace({kinds[modules[index]], likeness, seen[{modules[index], likeness}]++}, node).first->second;
    }
    if (node == std::ssize(ties.nodes)) ties.nodes.push_back({index});
    ties.node_of.push_back(node);
    if (first < index) continue;
    ties.nodes[node].runs += static_cast<double>(step.parts[place.part].runs);
    ++ties.nodes[node].members;
  }
  find_flows(step, refined, provenance, ties);
  return ties;
}

}  // namespace meshwright
