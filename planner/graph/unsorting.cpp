#include "planner/graph/unsorting.h"

#include <algorithm>
#include <map>

#include "ops/decomposer.h"
#include "ops/layouts.h"
#include "ops/matrices.h"
#include "ops/rule.h"
#include "ops/sorting.h"
#include "ops/sources.h"

namespace meshwright {
namespace {

// Each op on sorted rows gets a twin on the rows as they were. Whatever puts the rows back, or adds them up, takes its
// result from the twins, which leaves the sorted ops dead.
class Unsorter {
 public:
  explicit Unsorter(Graph& graph) : graph_(graph), d_(graph) {}

  // Says whether every sort of a router's choices has gone.
  bool run() {
    for (Op& op : std::exchange(graph_.ops, {})) {
      d_.set_origin(op.origin, op.module, op.backward);
      for (ValueId& value : op.inputs) rename(value);
      d_.append(op);
      if (!op.outputs.empty() && !note_sort(op) && !note_groups(op) && !put_back(op)) add_twin(op);
    }
    for (GraphOutput& output : graph_.outputs) rename(output.value);
    remove_dead_ops(graph_);
    return !orders_.empty() && std::ranges::none_of(graph_.ops, [&](const Op& op) {
      return ops::is<ops::Sort>(op) && sorted_.contains(op.outputs.at(1));
    });
  }

 private:
  // The value is `plain` with its dimension `dim` in this order.
  struct Sorted {
    ValueId plain;
    ValueId order;
    int dim = 0;
  };

  void rename(ValueId& value) const {
    if (const auto found = renamed_.find(value); found != renamed_.end()) value = found->second;
  }
  std::optional<Sorted> sorted(ValueId value) const {
    return sorted_.contains(value) ? std::optional(sorted_.at(value)) : std::nullopt;
  }
  template <class Typed>
  ValueId before(ValueId value) {
    while (const std::optional<Op> maker = d_.maker<Typed>(value)) value = maker->inputs[0];
    return value;
  }
  ValueId add(ValueId x, ValueId y) {
    return d_.emit("aten::add.Tensor", {TensorArg{}, TensorArg{}, int64_t{1}}, {x, y}, d_.type(x));
  }

  // How many things there were to choose from, if `keys` are the indices of the best. Otherwise 0.
  int64_t choices_behind(ValueId keys) {
    const ValueId indices = before<ops::Reshape>(keys);
    const std::optional<Op> top = d_.maker<ops::TopK>(indices);
    if (!top || top->outputs.at(1) != indices) return 0;
    const Shape scores = d_.type(top->inputs[0]).shape;
    return scores.empty() ? 0 : scores[ops::TopK{{*top}}.dim(scores.size())];
  }

  bool note_sort(const Op& op) {
    if (!ops::is<ops::Sort>(op) || ops::Sort{{op}}.descending() || d_.type(op.inputs[0]).rank() != 1) return false;
    const ValueId keys = op.inputs[0];
    const ValueId order = op.outputs.at(1);
    if (sorted_.contains(keys) && sorted_.at(keys).order == keys) {
      inverses_[order] = keys;
    } else if (choices_behind(keys) > 0) {
      const ValueId count = d_.count_to(d_.type(keys).elements());
      repeats_[count] = 1;
      orders_[keys] = order;
      sorted_.insert({{op.outputs[0], {keys, order}}, {order, {count, order}}});
    }
    return true;
  }

  // The groups that follow from the running counts of the keys are the sorted keys.
  bool note_groups(const Op& op) {
    if (!ops::is<ops::SearchSorted>(op) || !ops::SearchSorted{{op}}.counts_ends_passed()) return false;
    const std::optional<Op> ends = d_.maker<ops::RunningSum>(before<ops::Cast>(op.inputs[0]));
    const std::optional<Op> counts = ends ? d_.maker<ops::Histogram>(before<ops::Cast>(ends->inputs[0])) : ends;
    if (!counts || !d_.maker<ops::Count>(op.inputs[1])) return false;
    const ValueId keys = before<ops::Cast>(counts->inputs[0]);
    // In 16 bits, or past so many in single precision, the keys or their counts would be rounded.
    const DType counted = d_.type(counts->inputs[0]).dtype;
    const bool is_exact =
        item_size(counted) >= 4 && (counted != DType::kFloat32 || d_.type(keys).elements() <= 1 << 24);
    if (!orders_.contains(keys) || !is_exact || d_.type(keys) != d_.type(op.outputs[0]) ||
        !ops::Histogram{{*counts}}.counts_below(choices_behind(keys)))
      return false;
    sorted_[op.outputs[0]] = {keys, orders_.at(keys)};
    return true;
  }

  bool put_back(const Op& op) {
    const bool takes = ops::is<ops::TakeRows>(op);
    if (!takes && !ops::is<ops::PutRows>(op)) return false;
    const ValueId index = op.inputs[1];
    const ValueId source = op.inputs[takes ? 0 : 2];
    const ValueId result = op.outputs[0];
    if (d_.type(source) != d_.type(result) || d_.type(index).shape != Shape{d_.type(result).shape.at(0)}) return false;
    const std::optional<Sorted> rows = sorted(source);
    auto restores = [&](ValueId order) { return rows && rows->order == order && rows->dim == 0; };
    const auto inverse = inverses_.find(index);
    if (takes)
      return inverse != inverses_.end() && restores(inverse->second) && renamed_.emplace(result, rows->plain).second;
    if (ops::PutRows{{op}}.accumulates()) {
      if (inverse == inverses_.end() || rows || !d_.maker<ops::Full>(op.inputs[0])) return false;
      return sorted_.emplace(result, Sorted{add(op.inputs[0], source), inverse->second}).second;
    }
    if (restores(index)) return renamed_.emplace(result, rows->plain).second;
    const bool inverts = sorted_.contains(index) && sorted_.at(index).order == index && d_.maker<ops::Count>(source);
    return inverts && inverses_.emplace(result, index).second;
  }

  // The dimension that is this factor. -1 if none has it, and nothing if it is only a part of one.
  static std::optional<int> dim_of(const OperandFactors& dims, int factor) {
    for (int dim = 0; dim < std::ssize(dims); ++dim) {
      if (std::ranges::count(dims[dim], factor) > 0) return dims[dim].size() == 1 ? std::optional(dim) : std::nullopt;
    }
    return -1;
  }

  // An op that can be split anywhere along a factor, without knowing where, treats its items alike in any order.
  void add_twin(Op op) {
    const auto first = std::ranges::find_if(op.inputs, [&](ValueId value) { return sorted_.contains(value); });
    if (first == op.inputs.end() || has(op, Trait::kPositional) || draws(op)) return;
    const Sorted model = sorted_.at(*first);
    const std::optional<Rule> rule = find_rule(graph_, op);
    if (!rule || rule->inputs[first - op.inputs.begin()][model.dim].size() != 1) return;
    const int factor = rule->inputs[first - op.inputs.begin()][model.dim][0];
    auto is_unclear = [&](const OperandFactors& dims) { return !dim_of(dims, factor); };
    if (!rule->factors[factor].splittable || std::ranges::any_of(rule->outputs, is_unclear) ||
        std::ranges::count(op.outputs, kNoValue) > 0)
      return;
    for (size_t index = 0; index < op.inputs.size(); ++index) {
      ValueId& value = op.inputs[index];
      const std::optional<int> dim = dim_of(rule->inputs[index], factor);
      if (const std::optional<Sorted> own = sorted(value)) {
        if (own->order != model.order || own->dim != dim) return;
        value = own->plain;
      } else if (dim != -1 && !d_.maker<ops::Full>(value)) {
        return;
      }
    }
    const std::vector<ValueId> twins = spell(op);
    for (size_t index = 0; index < twins.size(); ++index) {
      if (const int dim = dim_of(rule->outputs[index], factor).value(); dim >= 0) {
        sorted_[op.outputs[index]] = {twins[index], model.order, dim};
      } else {
        renamed_[op.outputs[index]] = twins[index];
      }
    }
  }

  // Where the order has become a count, indexing by it only repeats rows, or adds up neighbours.
  std::vector<ValueId> spell(const Op& op) {
    if (const auto divide = ops::as<ops::FloorDivide>(op); divide && repeats_.contains(op.inputs[0])) {
      const std::vector<ValueId> quotient = d_.copy_of(op);
      if (const int64_t* by = divide->constant_divisor(); by != nullptr && *by > 0 && repeats_.at(op.inputs[0]) == 1)
        repeats_[quotient[0]] = *by;
      return quotient;
    }
    const bool takes = ops::is<ops::TakeRows>(op);
    if (!(takes || ops::is<ops::PutRows>(op)) || !repeats_.contains(op.inputs[1])) return d_.copy_of(op);
    const int64_t repeats = repeats_.at(op.inputs[1]);
    const Shape once = d_.type(op.inputs[0]).shape;
    Shape apart = once;
    Shape together = once;
    together[0] = d_.type(op.inputs[1]).elements();
    if (together[0] % repeats != 0 || together[0] / repeats != once[0]) return d_.copy_of(op);
    apart.insert(apart.begin() + 1, 1);
    const ValueId column = d_.reshape(op.inputs[0], apart);
    apart[1] = repeats;
    if (takes) return {d_.reshape(d_.expand(column, apart), together)};
    if (d_.type(op.inputs[2]).shape != together) return d_.copy_of(op);
    return {add(op.inputs[0], d_.reshape(d_.sum(d_.reshape(op.inputs[2], apart), {1}), once))};
  }

  Graph& graph_;
  Decomposer d_;
  std::map<ValueId, ValueId> renamed_;
  std::map<ValueId, Sorted> sorted_;
  std::map<ValueId, ValueId> orders_;    // By the keys.
  std::map<ValueId, ValueId> inverses_;  // The order that each undoes.
  std::map<ValueId, int64_t> repeats_;   // For 0, 0, 1, 1, 2, 2, ... it is 2.
};

}  // namespace

void remove_sorts(Graph& graph) {
  if (std::ranges::none_of(graph.ops, ops::is<ops::Grouped>)) return;
  Graph unsorted = graph;
  if (Unsorter(unsorted).run()) graph = std::move(unsorted);
}

}  // namespace meshwright
