#include "autoparallel/analysis/step.h"

#include <map>

#include "base/disjoint_sets.h"
#include "ops/layouts.h"

namespace meshwright {
namespace {

using Port = StepTrace::Port;

enum class Origin : uint8_t { kForward, kBackward, kUpdate };

// By value: the part of the step in which its tensor was first written. Clipping leaves a gradient a gradient.
std::vector<Origin> origins_of(const Graph& graph) {
  std::vector<Origin> origins(graph.values.size());
  Origin now = Origin::kForward;
  for (const Op& op : graph.ops) {
    if (op.backward || now != Origin::kForward) now = op.backward ? Origin::kBackward : Origin::kUpdate;
    const bool continues = (op.in_place() || ops::is<ops::Reshape>(op) || ops::is<ops::Permute>(op)) && !op.backward;
    for (const ValueId value : op.outputs) {
      if (value != kNoValue) origins[value] = continues ? origins[op.inputs.at(0)] : now;
    }
  }
  return origins;
}

class Joiner {
 public:
  Joiner(const std::vector<StepSegment>& segments, const std::vector<StepTrace::Link>& links) : segments_(segments) {
    for (const StepSegment& segment : segments) {
      first_port_.push_back(ports_.size());
      const Graph& graph = *segment.graph;
      for (size_t port = graph.inputs.size() + graph.outputs.size(); port > 0; --port) ports_.add();
    }
    for (const auto& [from, to] : links) {
      require(type_at(from) == type_at(to), "a step passes a value between ports of different types");
      ports_.unite(number(from), number(to));
    }
    for (int part = 0; part < std::ssize(segments); ++part) {
      const std::vector<GraphInput>& inputs = segments[part].graph->inputs;
      for (int index = 0; index < std::ssize(inputs); ++index) {
        if (inputs[index].successor >= 0)
          ports_.unite(number({part, index}), number({part, inputs[index].successor, true}));
      }
    }
  }

  Step join() && {
    for (int part = 0; part < std::ssize(segments_); ++part) append(part);
    step_.micro_batches.resize(step_.graph.values.size());
    return std::move(step_);
  }

 private:
  const TensorType& type_at(Port port) const {
    const Graph& graph = *segments_.at(port.segment).graph;
    return graph.values[port.is_output ? graph.outputs.at(port.index).value : graph.inputs.at(port.index).value];
  }

  int number(Port port) const {
    const size_t before = port.is_output ? segments_[port.segment].graph->inputs.size() : 0;
    return first_port_[port.segment] + static_cast<int>(before) + port.index;
  }

  // Appends the port's op, which makes `result` from `source`, or else from what its slot held last.
  Step::Slot& add_port(Port port, ValueId result, ValueId source = kNoValue) {
    const auto [entry, added] = slot_numbers_.try_emplace(ports_.find(number(port)), step_.slots.size());
    const int slot = entry->second;
    if (added) {
      step_.slots.push_back({static_cast<int>(step_.graph.ops.size())});
      latest_.push_back(kNoValue);
    }
    Op op{ops::Port::kName, {}, {}, {result}};
    if (const ValueId input = port.is_output ? source : latest_[slot]; input != kNoValue) {
      op.args = {TensorArg{}};
      op.inputs = {input};
    }
    latest_[slot] = result;
    step_.graph.ops.push_back(std::move(op));
    step_.places.push_back({static_cast<int>(port.segment), slot, !port.is_output});
    return step_.slots[slot];
  }

  void append(int part) {
    const StepSegment& segment = segments_[part];
    const Graph& graph = *segment.graph;
    Graph& joint = step_.graph;
    const auto offset = static_cast<ValueId>(joint.values.size());
    joint.values.insert(joint.values.end(), graph.values.begin(), graph.values.end());
    step_.parts.push_back({segment.runs, graph.inputs, graph.outputs});
    std::vector<int> modules;
    for (const Module& module : graph.modules) {
      const auto [entry, added] = module_numbers_.try_emplace({module.path, module.stage}, joint.modules.size());
      if (added) joint.modules.push_back(module);
      modules.push_back(entry->second);
    }

    for (int index = 0; index < std::ssize(graph.inputs); ++index) {
      const GraphInput& input = graph.inputs[index];
      Step::Slot& slot = add_port({part, index}, input.value + offset);
      if (!slot.read && !slot.written) {
        slot.now = segment.placements.at(index);
        slot.stays = input.weight || input.kept || input.successor >= 0;
      }
      slot.read = true;
      slot.weight = slot.weight || input.weight;
      slot.upload = slot.upload || input.source == GraphInput::Source::kUpload;
    }
    for (Op op : graph.ops) {
      for (auto* values : {&op.inputs, &op.outputs}) {
        for (ValueId& value : *values) value += value == kNoValue ? 0 : offset;
      }
      if (op.module >= 0) op.module = modules[op.module];
      joint.ops.push_back(std::move(op));
      step_.places.push_back({part});
    }
    std::vector<Origin> origins = origins_of(graph);
    for (int index = 0; index < std::ssize(graph.outputs); ++index) {
      const GraphOutput& output = graph.outputs[index];
      Step::Slot& slot =
          add_port({part, index, true}, joint.add_value(graph.values[output.value]), output.value + offset);
      slot.weight = slot.weight || output.weight;
      if (!slot.read && !slot.written) {
        slot.gradient = !output.weight && origins[output.value] == Origin::kBackward;
        slot.born = output.weight || origins[output.value] == Origin::kUpdate;
      }
      // A second copy of a gradient is an optimizer's first momentum.
      if (origins[output.value] == Origin::kBackward) origins[output.value] = Origin::kUpdate;
      slot.written = true;
    }
  }

  const std::vector<StepSegment>& segments_;
  std::vector<int> first_port_;  // By segment.
  DisjointSets ports_;
  std::map<int, int> slot_numbers_;
  std::map<std::pair<std::string, int>, int> module_numbers_;
  std::vector<ValueId> latest_;  // By slot.
  Step step_;
};

}  // namespace

Step join_segments(const std::vector<StepSegment>& segments, const std::vector<StepTrace::Link>& links) {
  return Joiner(segments, links).join();
}

}  // namespace meshwright
