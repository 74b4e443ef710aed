#include "shim/recorder/tape/segment.h"

#include <unordered_map>
#include "shim/recorder/tape/slice_log.h"

namespace meshwright {
namespace {

// Appends one call. `bases` holds the storage of each operand. Returns what Value::Id::output numbers.
std::vector<ValueId> append_call(GraphBuilder& builder, const Call& call, const std::vector<ValueId>& bases,
                                 int& scalar_inputs, size_t step, SliceLog* log) {
  auto log_for = [&](size_t operand) {
    if (log != nullptr) log->begin(step, operand);
    return log;
  };
  auto read = [&](size_t index) {
    const Call::Operand& operand = call.operands[index];
    return operand.view == nullptr ? kNoValue
                                   : read_view(builder, bases[index], *operand.base, *operand.view, log_for(index));
  };
  std::vector<ValueId> results;
  if (call.op.name.text().empty()) {
    const Geometry& target = *call.operands[0].view;
    results = {builder.expand(builder.cast(read(1), target.dtype), target.sizes)};
  } else {
    Op op = call.op;
    for (size_t index = 0; index < call.operands.size(); ++index) {
      op.inputs.push_back(read(index));
      if (call.operands[index].writes) op.outputs.push_back(builder.add_value(call.operands[index].view->type()));
    }
    for (const GeometryPtr& result : call.results) {
      op.outputs.push_back(result == nullptr ? kNoValue : builder.add_value(result->type()));
    }
    for (Arg& arg : op.args) {
      if (auto* scalar = std::get_if<ScalarInput>(&arg)) scalar->slot = scalar_inputs++;
    }
    if (op.seed_slot >= 0) op.seed_slot = scalar_inputs++;
    results = op.outputs;
    builder.append(std::move(op));
  }

  auto result = results.begin();
  for (size_t index = 0; index < call.operands.size(); ++index) {
    const Call::Operand& operand = call.operands[index];
    if (!operand.writes) continue;
    if (!operand.replaces)
      *result = write_view(builder, bases[index], *operand.base, *operand.view, *result, log_for(index));
    ++result;
  }
  return results;
}

}  // namespace

Graph build_graph(const Segment& segment, SliceLog* log) {
  Graph graph;
  GraphBuilder builder(graph);
  for (const Segment::Input& input : segment.inputs) {
    graph.inputs.push_back(
        {graph.add_value(input.geometry->type()), input.source, input.weight, input.kept, input.successor});
  }
  std::vector<std::vector<ValueId>> results;
  auto resolve = [&](Segment::Ref ref) {
    if (ref.step == Segment::Ref::kNothing) return kNoValue;
    return ref.step == Segment::Ref::kInput ? graph.inputs[ref.output].value : results[ref.step][ref.output];
  };
  std::unordered_map<const Module*, int> numbers = {{nullptr, -1}};
  auto number_of = [&](const Module* module) {
    const auto [entry, added] = numbers.try_emplace(module, graph.modules.size());
    if (added) graph.modules.push_back(*module);
    return entry->second;
  };
  auto operand = segment.operands.begin();
  for (const CallPtr& call : segment.steps) {
    std::vector<ValueId> bases(call->operands.size());
    for (ValueId& base : bases) base = resolve(*operand++);
    const Scope& scope = segment.scopes[results.size()];
    builder.set_origin(static_cast<int>(results.size()), number_of(scope.module), scope.backward);
    results.push_back(append_call(builder, *call, bases, graph.scalar_inputs, results.size(), log));
  }
  for (const Segment::Output& output : segment.outputs) graph.outputs.push_back({resolve(output.ref), output.weight});
  remove_dead_ops(graph);
  return graph;
}

}  // namespace meshwright
