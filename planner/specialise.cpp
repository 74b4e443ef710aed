#include "planner/specialise.h"

namespace meshwright {

Plan specialise(const Program& shared, const Analysis& analysis, const Strategy& strategy) {
  const int ranks = shared.mesh.ranks();
  Plan plan(ranks, shared);
  for (int rank = 0; rank < ranks; ++rank) {
    plan[rank].rank = rank;
    size_t index = 0;
    for (Instruction& instruction : plan[rank].instructions) {
      auto* compute = std::get_if<Compute>(&instruction.action);
      if (compute == nullptr) continue;
      const std::optional<Rule>& rule = analysis.rules[index];
      const Signature& signature = strategy.signatures[index++];
      if (!rule) continue;
      compute->op = localise(std::move(compute->op), *rule, signature, ranks, rank);
      compute->idle = signature.share(signature.extent, ranks, rank) == 0;
      compute->flops = signature.share(rule->flops, ranks, rank);
    }
  }
  return plan;
}

}  // namespace meshwright
