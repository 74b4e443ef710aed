#pragma once

#include "autoparallel/analysis/fusing.h"
#include "autoparallel/analysis/ties.h"

namespace meshwright {

// A step, with everything about it that holds on any mesh.
struct StepAnalysis {
  // `wanted_rows` is as for FactorClasses.
  StepAnalysis(Step studied, int64_t wanted_rows, bool tie_layers, bool fuses = true)
      : step(std::move(studied)),
        refined(analyse(step.graph)),
        provenance(trace_provenance(step, refined)),
        classes(step.graph, refined, provenance, wanted_rows),
        tables(step, refined, provenance),
        ties(find_ties(step, refined, provenance, classes, tables, tie_layers)),
        fusing(fuses ? foresee_fusion(step) : std::vector<Fusing>(step.graph.ops.size())) {}

  const Graph& graph() const { return step.graph; }
  int64_t flops(size_t op) const { return refined.rules[op] ? refined.rules[op]->flops : 0; }
  bool is_view(size_t op) const { return refined.rules[op] && refined.rules[op]->view; }
  // Whether the op only hands on a weight: a view or a cast of one.
  bool passes_weight(size_t op) const {
    const ValueId result = graph().ops[op].outputs.empty() ? kNoValue : graph().ops[op].outputs[0];
    return result != kNoValue && provenance[result].weight && provenance[result].root != result;
  }

  Step step;
  RefinedRules refined;
  std::vector<Provenance> provenance;
  FactorClasses classes;
  Tables tables;
  Ties ties;
  std::vector<Fusing> fusing;  // By op.
};

}  // namespace meshwright
