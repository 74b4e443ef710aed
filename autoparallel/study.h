#pragma once

#include "autoparallel/fusing.h"
#include "autoparallel/ties.h"

namespace meshwright {

// A step, with everything about it that holds on any mesh.
struct Study {
  // `wanted_rows` is as for FactorClasses.
  Study(Step studied, int64_t wanted_rows, bool tie_layers, bool fuses = true)
      : step(std::move(studied)),
        analysis(analyse(step.graph)),
        provenance(trace_provenance(step, analysis)),
        classes(step.graph, analysis, provenance, wanted_rows),
        ties(find_ties(step, analysis, provenance, classes, tie_layers)),
        fusing(fuses ? foresee_fusion(step) : std::vector<Fusing>(step.graph.ops.size())) {}

  const Graph& graph() const { return step.graph; }
  int64_t flops(size_t op) const { return analysis.rules[op] ? analysis.rules[op]->flops : 0; }
  bool is_view(size_t op) const { return analysis.rules[op] && analysis.rules[op]->view; }
  // Whether the op only hands on a weight: a view or a cast of one.
  bool passes_weight(size_t op) const {
    const ValueId result = graph().ops[op].outputs.empty() ? kNoValue : graph().ops[op].outputs[0];
    return result != kNoValue && provenance[result].weight && provenance[result].root != result;
  }

  Step step;
  Analysis analysis;
  std::vector<Provenance> provenance;
  FactorClasses classes;
  Ties ties;
  std::vector<Fusing> fusing;  // By op.
};

}  // namespace meshwright
