#include "autoparallel/search/options.h"

#include <algorithm>
#include "ir/elements.h"
#include "ops/indexing.h"
#include "ops/layouts.h"
#include "ops/matrices.h"
#include "ops/micro_batches.h"

namespace meshwright {
namespace {

// Keeps the signatures that satisfy `wanted`, unless none does.
template <class Wanted>
void prefer(std::vector<Signature>& options, Wanted wanted) {
  if (std::ranges::any_of(options, wanted))
    std::erase_if(options, [&](const Signature& each) { return !wanted(each); });
}

bool is_split(const Signature& signature) { return signature.splits(); }

std::vector<Signature> port_options(const StepAnalysis& analysis, const Step::Slot& slot, int ranks, size_t axis) {
  const ValueId value = analysis.graph().ops[slot.first_port].outputs[0];
  std::vector<Sbp> states = {slot.fixed ? slot.now.layout[axis] : Sbp::broadcast()};
  if (!slot.fixed && ranks > 1) {
    std::ranges::copy(splits_of(analysis.graph(), analysis.refined, value, ranks), std::back_inserter(states));
    // An accumulator, such as a gradient between two backward passes, need not be reduced yet.
    const bool found_unreduced = std::ranges::any_of(slot.now.layout, &Sbp::is_partial);
    const DType dtype = analysis.graph().values[value].dtype;
    if ((slot.written || found_unreduced) && !slot.weight && !slot.upload && dtype != DType::kBool &&
        !lacks_format(dtype)) {
      states.push_back(Sbp::partial());
    }
  }
  std::vector<Signature> options;
  for (const Sbp& state : states) options.push_back({{state}, {state}, state.is_split() ? state : Sbp()});
  return options;
}

// A rank with no share of a sum would drop its term of the addend, so axes and micro-batches that nest must leave none
// without.
bool leaves_a_rank_idle(const Signature& option, const Candidate& candidate, size_t axis,
                        const std::vector<Signature>& chosen, const std::optional<Sbp>& micro_batch) {
  int64_t takers = int64_t{candidate.axes[axis]} * (micro_batch == option.loop ? candidate.micro_batches : 1);
  for (size_t other = 0; other < chosen.size(); ++other) {
    if (other != axis && chosen[other].loop == option.loop) takers *= candidate.axes[other];
  }
  return option.splits() && option.loop.extent < takers;
}

// Rows travel along one axis, so no other may divide the groups.
bool share_routed_groups(const Op& op, const Signature& one, const Signature& other) {
  return (routes(op, one) || routes(op, other)) && one.inputs[ops::Grouped::kHeld].is_split() &&
         other.inputs[ops::Grouped::kHeld].is_split();
}

void narrow_port(const StepAnalysis& analysis, const Step::Slot& slot, const Candidate& candidate, Role role,
                 std::vector<Signature>& options) {
  const Op& port = analysis.graph().ops[slot.first_port];
  if (role == Role::kTensor && slot.weight && analysis.graph().values[port.outputs[0]].rank() > 1)
    prefer(options, is_split);
  if (!divides_tokens(role) || !candidate.zero) return;
  const int zero = *candidate.zero;
  if (slot.weight) return prefer(options, [&](const Signature& each) { return each.splits() == (zero == 3); });
  // What is left is an optimizer's state, or a gradient.
  if (!slot.written || analysis.classes.has_batch(slot.first_port)) return;
  if (zero == 0) return prefer(options, [](const Signature& each) { return !each.splits(); });
  if (std::ranges::none_of(options, is_split)) return;
  prefer(options, [&](const Signature& each) { return each.splits() || (zero == 1 && each.outputs[0].is_partial()); });
}

}  // namespace

std::vector<Signature> legal_options(const StepAnalysis& analysis, int node, const Candidate& candidate, size_t axis,
                                     const std::vector<Signature>& chosen, const std::vector<int>& places) {
  const int index = analysis.ties.nodes[node].op;
  const Op& op = analysis.graph().ops[index];
  const Step::Place& place = analysis.step.places[index];
  const int ranks = candidate.axes[axis];
  if (place.slot >= 0 && analysis.step.slots[place.slot].fixed)
    return port_options(analysis, analysis.step.slots[place.slot], ranks, axis);
  std::vector<Signature> options = place.slot >= 0
                                       ? port_options(analysis, analysis.step.slots[place.slot], ranks, axis)
                                       : signatures_of(analysis.graph(), analysis.refined, index, ranks);
  const int table = candidate.axes.size() == 1 && candidate.stages == 1 ? analysis.tables.table_of(index) : -1;
  if (table >= 0 || ops::is<ops::Grouped>(op)) {
    std::ranges::move(routed_signatures_of(analysis.graph(), analysis.refined, index, ranks),
                      std::back_inserter(options));
  }
  if (table >= 0 && places[table] >= 0) {
    options.push_back(sole_signature(analysis.graph(), op, places[table]));
    if (place.slot >= 0) options.back().inputs = options.back().outputs;
  }
  if (ranks == 1) options.resize(1);

  const std::optional<Rule>& rule = analysis.refined.rules[index];
  std::erase_if(options, [&](const Signature& option) {
    for (size_t other = 0; other < chosen.size(); ++other) {
      if (other != axis &&
          (!compatible(option.loop, chosen[other].loop) || share_routed_groups(op, option, chosen[other])))
        return true;
    }
    if (!rule || !rule->addend) return false;
    const bool takes_terms = option.inputs[*rule->addend].is_partial();
    return !compatible(option.loop, place.micro_batch.value_or(Sbp())) ||
           (takes_terms && leaves_a_rank_idle(option, candidate, axis, chosen, place.micro_batch));
  });
  if (ops::is<ops::Pin>(op) && axis < ops::Pin{{op}}.states().size()) {
    const int64_t dim = ops::Pin{{op}}.states()[axis];
    prefer(options, [&](const Signature& each) {
      return dim < 0 ? each.outputs[0].is_broadcast() : each.splits() && each.outputs[0].dim == dim;
    });
    prefer(options, [](const Signature& each) { return each.outputs[0].outer == 1; });
  }
  return options;
}

void imitate(const Signature& example, std::vector<Signature>& options) {
  auto alike = [](const Sbp& a, const Sbp& b) { return a.kind == b.kind && a.dim == b.dim; };
  auto differs = [&](const Signature& each) {
    return !std::ranges::equal(each.inputs, example.inputs, alike) ||
           !std::ranges::equal(each.outputs, example.outputs, alike) ||
           (each.loop.extent == 1) != (example.loop.extent == 1);
  };
  if (std::ranges::all_of(options, differs)) return;
  std::erase_if(options, differs);
  // Of the factors of a dimension such as time x batch, either the size or what lies outside it has stayed the same.
  prefer(options, [&](const Signature& each) { return (each.loop.outer == 1) == (example.loop.outer == 1); });
  prefer(options, [&](const Signature& each) { return each.loop.outer == example.loop.outer; });
  prefer(options, [&](const Signature& each) { return each.loop.extent == example.loop.extent; });
}

namespace {

void narrow_to_role(const StepAnalysis& analysis, int node, const Candidate& candidate, size_t axis,
                    std::vector<Signature>& options) {
  // Giving one rank everything is legal, but divides nothing.
  prefer(options, [](const Signature& each) { return each.loop.extent != 1; });
  const int index = analysis.ties.nodes[node].op;
  const Role role = candidate.roles[axis];
  if (const int slot = analysis.step.places[index].slot; slot >= 0) {
    return narrow_port(analysis, analysis.step.slots[slot], candidate, role, options);
  }
  auto of_kind = [&](FactorKind kind) {
    return [&, kind](const Signature& each) { return analysis.classes.kind(index, each.loop) == kind; };
  };
  if (role == Role::kTensor && analysis.flops(index) > 0) prefer(options, of_kind(FactorKind::kWeight));
  if (!divides_tokens(role)) return;
  if (role == Role::kExpert)
    prefer(options, [&](const Signature& each) { return routes(analysis.graph().ops[index], each); });
  // Routed ids are divided as the batch is.
  if (analysis.tables.table_of(index) >= 0 && ops::is<ops::RowAccess>(analysis.graph().ops[index]) &&
      candidate.zero.value_or(3) == 3)
    return prefer(options, [&](const Signature& each) {
      return routes(analysis.graph().ops[index], each) || of_kind(FactorKind::kBatch)(each) ||
             !analysis.classes.has_batch(index);
    });
  if (role == Role::kContext) prefer(options, of_kind(FactorKind::kPosition));
  prefer(options, of_kind(FactorKind::kBatch));
  if (analysis.classes.has_batch(index)) return;
  const bool accumulates = ops::is<ops::LeaveMicroBatch>(analysis.graph().ops[index]);
  if (accumulates && candidate.zero < 2)
    prefer(options, [](const Signature& each) { return each.outputs[0].is_partial(); });
  const bool casts_weight = analysis.passes_weight(index) && !analysis.is_view(index);
  if (candidate.zero == 0 && analysis.classes.rows() > 0)
    prefer(options, [](const Signature& each) { return !each.splits(); });
  if ((candidate.zero >= 2 && accumulates) || (candidate.zero == 3 && casts_weight)) prefer(options, is_split);
}

}  // namespace

// A table may lie on one rank whatever the axis is for, unless the weights are to be copied.
void narrow_options(const StepAnalysis& analysis, int node, const Candidate& candidate, size_t axis,
                    std::vector<Signature>& options) {
  const bool keeps_sole = options.size() > 1 && options.back().loop.is_sole() && candidate.zero.value_or(3) == 3;
  std::optional<Signature> sole;
  if (keeps_sole) sole = std::move(options.back()), options.pop_back();
  narrow_to_role(analysis, node, candidate, axis, options);
  if (sole) options.push_back(std::move(*sole));
}

}  // namespace meshwright
