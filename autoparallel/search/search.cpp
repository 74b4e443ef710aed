#include "autoparallel/search/search.h"

#include <algorithm>
#include <numeric>

#include "autoparallel/search/options.h"
#include "autoparallel/solver/solver.h"
#include "ops/indexing.h"
#include "ops/micro_batches.h"

namespace meshwright {
namespace {

// Among equal predictions, the one that stores less wins, and then the earlier option: an outer dimension, whose
// pieces are contiguous.
constexpr double kSecondsPerStoredByte = 1e-13;
constexpr double kSecondsPerScarceByte = 1e-6;
// Only a few temporaries are there at once.
constexpr double kTemporaryShare = 0.25;
constexpr double kTieBreakSeconds = 1e-9;
// The search cannot see the schedule. It counts on hiding this part of the wait for a weight or a gradient.
constexpr double kHidden = 0.5;

// Memory is counted at two moments.
enum Moment : uint8_t { kEndOfForward, kEndOfBackward, kMoments };

// The layout that one node of the problem gives to a value, or needs of it, under each of its choices.
struct Terminal {
  int node = -1;
  std::vector<Layout> layouts;
};

// States the choice on one axis as a ChoiceProblem, with a node for each of the ties' nodes and each shared value.
class Formulation {
 public:
  Formulation(const StepAnalysis& analysis, const Candidate& candidate, const CostModel& costs,
              const Allowance& allowance, Strategy& strategy, size_t axis, const Examples* examples = nullptr)
      : analysis_(analysis),
        candidate_(candidate),
        costs_(costs),
        allowance_(allowance),
        strategy_(strategy),
        axis_(axis),
        examples_(examples) {
    const Ties& ties = analysis.ties;
    // Message passing visits nodes in order, and does best when neighbours in the graph are near in that order.
    std::vector<std::vector<size_t>> made_by(ties.nodes.size());
    for (size_t flow = 0; flow < ties.flows.size(); ++flow) made_by[ties.flows[flow].source.node].push_back(flow);
    hubs_.resize(ties.flows.size());
    for (int node = 0; node < std::ssize(ties.nodes); ++node) {
      add_node(node);
      for (const size_t flow : made_by[node]) {
        if (ties.flows[flow].uses.size() > 1) hubs_[flow].node = new_node({}, per_micro_batch(ties.flows[flow]));
      }
    }
    for (size_t flow = 0; flow < ties.flows.size(); ++flow) connect(flow);
  }

  void solve() {
    problem_.usage_limit = allowance_.bytes;
    const Solution solution = meshwright::solve(problem_);
    const std::vector<int>& choices = solution.choices;
    for (size_t node = 0; node < options_.size(); ++node) {
      strategy_.signatures[node][axis_] = std::move(options_[node][choices[numbers_[node]]]);
    }
    for (size_t flow = 0; flow < hubs_.size(); ++flow) {
      if (hubs_[flow].node >= 0) strategy_.shared[flow] = hubs_[flow].layouts[choices[hubs_[flow].node]];
    }
    strategy_.fits = solution.fits;
    strategy_.counted_bytes = problem_.peak_of(choices);
    double saved = 0;
    for (const size_t index : saved_)
      saved += static_cast<double>(problem_.usages[index].amounts[choices[problem_.usages[index].node]]);
    strategy_.saved_bytes = static_cast<int64_t>(saved / allowance_.kept_share);
    strategy_.micro_batch_seconds = 0;
    for (size_t node = 0; node < choices.size(); ++node) {
      if (node_per_micro_batch_[node]) strategy_.micro_batch_seconds += problem_.nodes[node][choices[node]];
    }
    for (const size_t index : edges_per_micro_batch_) {
      const ChoiceProblem::Edge& edge = problem_.edges[index];
      strategy_.micro_batch_seconds += edge.costs[choices[edge.a] * problem_.nodes[edge.b].size() + choices[edge.b]];
    }
    strategy_.other_seconds = solution.cost - strategy_.micro_batch_seconds;
  }

 private:
  bool per_micro_batch(const Ties::Flow& flow) const { return analysis_.step.micro_batches[flow.value].has_value(); }

  int new_node(std::vector<double> costs, bool in_micro_batches) {
    problem_.nodes.push_back(std::move(costs));
    node_per_micro_batch_.push_back(in_micro_batches);
    return static_cast<int>(problem_.nodes.size() - 1);
  }

  Terminal terminal(Ties::End end, std::vector<Sbp> Signature::*side) const {
    Terminal made{numbers_[end.node]};
    Layout layout = strategy_.layout(end.node, side, end.operand);
    for (const Signature& option : options_[end.node]) {
      layout[axis_] = (option.*side)[end.operand];
      made.layouts.push_back(layout);
    }
    return made;
  }

  bool is_port(Ties::End end) const { return analysis_.step.places[analysis_.ties.nodes[end.node].op].slot >= 0; }
  const Op& op_at(Ties::End end) const { return analysis_.graph().ops[analysis_.ties.nodes[end.node].op]; }

  // It is offloaded, and only ever some of its rows are needed.
  bool is_table(const Ties::Flow& flow) const {
    auto touches_rows = [&](Ties::End use) { return use.operand == 0 && ops::is<ops::RowAccess>(op_at(use)); };
    auto passes = [&](Ties::End use) { return is_port(use) || touches_rows(use); };
    return allowance_.offloads && std::ranges::all_of(flow.uses, passes) &&
           (std::ranges::any_of(flow.uses, touches_rows) || ops::is<ops::AddListedRows>(op_at(flow.source)));
  }

  // By node: the ops and slots at the ends of tables' flows.
  std::vector<bool> find_tables() const {
    std::vector<bool> tables(analysis_.ties.nodes.size());
    for (const Ties::Flow& flow : analysis_.ties.flows) {
      if (!is_table(flow)) continue;
      tables[flow.source.node] = true;
      for (const Ties::End use : flow.uses) tables[use.node] = true;
    }
    return tables;
  }

  // A rank can fetch the next batch's rows only if it gets their ids from the script, and not from its peers.
  bool brings_offloaded_ids(int index) const {
    const int slot = analysis_.step.places[index].slot;
    if (slot < 0 || !analysis_.step.slots[slot].upload || analysis_.step.slots[slot].fixed) return false;
    const ValueId upload = analysis_.graph().ops[index].outputs[0];
    return std::ranges::count(offloaded_ids_, upload) > 0;
  }
  std::vector<ValueId> find_offloaded_ids() const {
    std::vector<ValueId> roots;
    for (int node = 0; node < std::ssize(tables_); ++node) {
      const Op& op = op_at({node});
      if (tables_[node] && ops::is<ops::Embedding>(op))
        roots.push_back(analysis_.provenance[op.inputs[ops::RowAccess::kIds]].root);
    }
    return roots;
  }

  double offloading_seconds(int node, const TensorType& type, const Layout& layout) const {
    if (!allowance_.offloads || tables_[node]) return 0;
    const Price price = costs_.offloading(costs_.bytes(type, layout, {}));
    return 2 * (price.busy + (1 - kHidden) * price.waiting);
  }

  double missing_seconds(int node, const std::vector<const Signature*>& signatures) const {
    const Op& op = op_at({node});
    if (!tables_[node] || !ops::is<ops::RowAccess>(op)) return 0;
    Layout table;
    Layout ids;
    for (const Signature* each : signatures) table.push_back(each->inputs[0]), ids.push_back(each->inputs[1]);
    return costs_.cached_rows(analysis_.graph().values[op.inputs[1]], table, ids,
                              analysis_.step.micro_batches[op.inputs[1]]);
  }

  // The terminal's node holds `copies` of the value, spread over the stages.
  void store(const Terminal& holder, ValueId value, double copies, Moment from, Moment until) {
    ChoiceProblem::Usage usage{holder.node, from, until};
    for (size_t choice = 0; choice < holder.layouts.size(); ++choice) {
      const double bytes = copies * costs_.bytes(analysis_.graph().values[value], holder.layouts[choice],
                                                 analysis_.step.micro_batches[value]);
      usage.amounts.push_back(static_cast<int64_t>(bytes / candidate_.stages));
      problem_.nodes[holder.node][choice] +=
          bytes * (allowance_.least ? kSecondsPerScarceByte / candidate_.stages : kSecondsPerStoredByte);
    }
    if (from < until) problem_.usages.push_back(std::move(usage));
  }

  double slot_seconds(const Step::Slot& slot, const Layout& layout) const {
    const TensorType& type = analysis_.graph().values[analysis_.graph().ops[slot.first_port].outputs[0]];
    if (!slot.read) {  // Whoever uses a partial output will have to reduce it, but perhaps only after adding to it.
      Layout reduced = layout;
      std::ranges::replace_if(reduced, &Sbp::is_partial, Sbp::broadcast());
      return costs_.conversion(type, {}, layout, reduced).seconds() / 8;
    }
    double placing = 0;
    if (slot.upload) placing = costs_.upload(type, layout);
    if (candidate_.stage_on(slot.now.mesh)) placing = costs_.conversion(type, {}, slot.now.layout, layout).seconds();
    return slot.stays && (slot.weight || !slot.upload) ? placing / kExpectedSteps : placing;
  }

  void add_node(int node) {
    const Ties::Node& tied = analysis_.ties.nodes[node];
    const Op& op = analysis_.graph().ops[tied.op];
    const Step::Place& place = analysis_.step.places[tied.op];
    std::vector<Signature>& options =
        options_.emplace_back(legal_options(analysis_, node, candidate_, axis_, strategy_.signatures[node], places_));
    if (examples_ != nullptr && (*examples_)[node] != nullptr) imitate((*(*examples_)[node])[axis_], options);
    // An offloaded table is worked on as it lies, whatever the axis is for.
    if (!tables_[node] || place.slot >= 0) narrow_options(analysis_, node, candidate_, axis_, options);
    if (brings_offloaded_ids(tied.op))
      std::erase_if(options, [](const Signature& each) { return each.loop.extent > 1; });
    std::vector<double> costs;
    for (size_t choice = 0; choice < options.size(); ++choice)
      costs.push_back(kTieBreakSeconds * static_cast<double>(choice));
    const int number = numbers_.emplace_back(new_node(std::move(costs), place.micro_batch.has_value()));

    if (place.slot >= 0) {
      const Terminal own = terminal({node, 0}, &Signature::outputs);
      for (size_t choice = 0; choice < options.size(); ++choice) {
        problem_.nodes[number][choice] +=
            tied.runs * slot_seconds(analysis_.step.slots[place.slot], own.layouts[choice]) +
            tied.runs * offloading_seconds(node, analysis_.graph().values[op.outputs[0]], own.layouts[choice]);
      }
      return store(own, op.outputs[0], tied.members,
                   analysis_.step.slots[place.slot].gradient ? kEndOfBackward : kEndOfForward, kMoments);
    }
    std::vector<const Signature*> signatures;
    for (const Signature& signature : strategy_.signatures[node]) signatures.push_back(&signature);
    for (size_t choice = 0; choice < options.size(); ++choice) {
      signatures[axis_] = &options[choice];
      problem_.nodes[number][choice] +=
          tied.runs * (place.micro_batch ? candidate_.micro_batches : 1) *
          (costs_.compute(analysis_, tied.op, signatures) + missing_seconds(node, signatures));
    }
    // An accumulator later becomes the gradient.
    if (ops::is<ops::LeaveMicroBatch>(op))
      store(terminal({node, 0}, &Signature::outputs), op.outputs[0], tied.members, kEndOfForward, kEndOfBackward);
  }

  void add_edge(const Ties::Flow& flow, const Terminal& from, const Terminal& to) {
    const TensorType& type = analysis_.graph().values[flow.value];
    const Provenance& origin = analysis_.provenance[flow.value];
    const bool dense = !analysis_.is_view(origin.maker) || analysis_.step.places[origin.maker].slot >= 0;
    const bool overlaps = flow.gradient || (origin.weight && !origin.from_gradient);
    const bool bucketed = overlaps || (origin.from_gradient && !analysis_.graph().ops[origin.maker].backward);
    const double bucket = bucketed ? std::min(1.0, static_cast<double>(type.bytes()) / kBucketBytes) : 1;
    const bool repeats = per_micro_batch(flow) || (origin.weight && candidate_.zero == 3);
    const double runs = flow.runs * (repeats ? candidate_.micro_batches : 1);

    const bool stays = is_table(flow);

    ChoiceProblem::Edge edge{from.node, to.node};
    edge.costs.reserve(from.layouts.size() * to.layouts.size());
    for (const Layout& have : from.layouts) {
      for (const Layout& want : to.layouts) {
        const Price price = costs_.conversion(type, analysis_.step.micro_batches[flow.value], have, want, dense);
        // A conversion holds its source, its result and its scratch at once.
        double crowding = allowance_.least ? price.sent_bytes * kSecondsPerScarceByte : 0;
        if (stays && have != want) crowding += static_cast<double>(type.bytes()) * kSecondsPerScarceByte;
        // Every rank would wait there for the one, in place of serving its own tables.
        if (have[axis_].is_sole() && !want[axis_].is_split())
          crowding += static_cast<double>(type.bytes()) * kSecondsPerScarceByte;
        edge.costs.push_back(
            crowding + runs * (price.busy + price.waiting * (overlaps ? 1 - kHidden : 1) + price.latency * bucket));
      }
    }
    if (repeats) edges_per_micro_batch_.push_back(problem_.edges.size());
    problem_.edges.push_back(std::move(edge));
  }

  // Consumers share a conversion. So a value with several gets a node of its own, which chooses the layout that it is
  // converted to once, and from which each consumer takes what it needs.
  void connect(size_t index) {
    const Ties::Flow& flow = analysis_.ties.flows[index];
    const Terminal source = terminal(flow.source, &Signature::outputs);
    std::vector<Terminal> uses;
    for (const Ties::End use : flow.uses) uses.push_back(terminal(use, &Signature::inputs));
    Terminal& hub = hubs_[index];
    if (hub.node >= 0) {
      std::vector<Sbp> states = {Sbp::broadcast()};
      for (const Layout& layout : source.layouts) states.push_back(layout[axis_]);
      for (const Terminal& use : uses) {
        for (const Layout& layout : use.layouts) states.push_back(layout[axis_]);
      }
      std::ranges::sort(states);
      states.erase(std::unique(states.begin(), states.end()), states.end());
      Layout layout = strategy_.shared[index];
      for (const Sbp& state : states) {
        layout[axis_] = state;
        if (std::ranges::all_of(layout, [&](const Sbp& other) { return compatible(state, other); }))
          hub.layouts.push_back(layout);
      }
      problem_.nodes[hub.node].resize(hub.layouts.size());
      add_edge(flow, source, hub);
    }
    const Terminal& holder = hub.node >= 0 ? hub : source;
    for (const Terminal& use : uses) add_edge(flow, holder, use);
    if (allowance_.least) {
      uses.push_back(source);
      for (const Terminal& end : uses) store(end, flow.value, kTemporaryShare * candidate_.stages, kMoments, kMoments);
    }
    if (flow.saved == 0) return;
    // The first stage has as many micro-batches under way as there are stages.
    const int micro_batches = per_micro_batch(flow) ? std::min(candidate_.stages, candidate_.micro_batches) : 1;
    saved_.push_back(problem_.usages.size());
    store(holder, flow.value, allowance_.kept_share * flow.saved * micro_batches, kEndOfForward, kEndOfBackward);
  }

  const StepAnalysis& analysis_;
  const Candidate& candidate_;
  const CostModel& costs_;
  Allowance allowance_;
  Strategy& strategy_;
  size_t axis_;
  const Examples* examples_;
  std::vector<int> places_ = analysis_.tables.deal(candidate_.mesh());
  std::vector<bool> tables_ = find_tables();
  std::vector<ValueId> offloaded_ids_ = find_offloaded_ids();
  ChoiceProblem problem_;
  std::vector<bool> node_per_micro_batch_;
  std::vector<size_t> edges_per_micro_batch_;
  std::vector<size_t> saved_;  // The usages that are activations.
  // By the ties' node.
  std::vector<std::vector<Signature>> options_;
  std::vector<int> numbers_;
  std::vector<Terminal> hubs_;  // By flow.
};

Strategy all_broadcast(const StepAnalysis& analysis, const Candidate& candidate) {
  Strategy strategy;
  for (const Ties::Node& node : analysis.ties.nodes) {
    const Op& op = analysis.graph().ops[node.op];
    const int slot = analysis.step.places[node.op].slot;
    std::vector<Signature>& signatures = strategy.signatures.emplace_back(
        candidate.axes.size(),
        Signature{std::vector<Sbp>(slot >= 0 ? 1 : op.inputs.size()), std::vector<Sbp>(op.outputs.size())});
    for (size_t axis = 0; slot >= 0 && analysis.step.slots[slot].fixed && axis < signatures.size(); ++axis) {
      signatures[axis].inputs = signatures[axis].outputs = {analysis.step.slots[slot].now.layout[axis]};
    }
  }
  strategy.shared.assign(analysis.ties.flows.size(), Layout(candidate.axes.size()));
  return strategy;
}

}  // namespace

Layout Strategy::layout(int node, std::vector<Sbp> Signature::*side, size_t operand) const {
  Layout layout;
  layout.reserve(signatures[node].size());
  for (const Signature& signature : signatures[node]) layout.push_back((signature.*side)[operand]);
  return layout;
}

Strategy find_strategy(const StepAnalysis& analysis, const Candidate& candidate, const Hardware& hardware,
                       const Allowance& allowance, const Strategy* start) {
  Strategy strategy = start == nullptr ? all_broadcast(analysis, candidate) : *start;
  const CostModel costs(hardware, candidate.mesh(), candidate.micro_batches);
  // From the innermost axis outwards, and back. Until an axis has been solved, the others count on it to divide the
  // memory.
  const size_t axes = candidate.axes.size();
  for (size_t step = 0; step < 2 * axes - 1; ++step) {
    const size_t axis = step < axes ? axes - 1 - step : step - axes + 1;
    double allowed = static_cast<double>(allowance.bytes);
    for (size_t outer = 0; start == nullptr && step < axes && outer < axis; ++outer) allowed *= candidate.axes[outer];
    Allowance own = allowance;
    own.bytes = static_cast<int64_t>(std::min(allowed, 1e18));
    Formulation(analysis, candidate, costs, own, strategy, axis).solve();
  }
  return strategy;
}

Strategy adapt_strategy(const StepAnalysis& analysis, const Candidate& candidate, const Hardware& hardware,
                        const Examples& examples) {
  Strategy strategy = all_broadcast(analysis, candidate);
  const CostModel costs(hardware, candidate.mesh(), candidate.micro_batches);
  for (size_t axis = candidate.axes.size(); axis-- > 0;) {
    Formulation(analysis, candidate, costs, {}, strategy, axis, &examples).solve();
  }
  return strategy;
}

Strategy draw_strategy(const StepAnalysis& analysis, const Candidate& candidate, std::mt19937_64& random) {
  Strategy strategy = all_broadcast(analysis, candidate);
  const std::vector<int> places = analysis.tables.deal(candidate.mesh());
  for (int node = 0; node < std::ssize(strategy.signatures); ++node) {
    for (size_t axis = 0; axis < candidate.axes.size(); ++axis) {
      const std::vector<Signature> options =
          legal_options(analysis, node, candidate, axis, strategy.signatures[node], places);
      strategy.signatures[node][axis] = options[random() % options.size()];
    }
  }
  return strategy;
}

}  // namespace meshwright
