#include "planner/fusion.h"

#include <algorithm>
#include <numeric>

#include "autoparallel/fusing.h"
#include "ir/disjoint_sets.h"
#include "ir/formula.h"
#include "ir/ops.h"

namespace meshwright {
namespace {

// A longer chain's tiles would no longer fit the first-level cache.
constexpr size_t kLongestChain = 40;
// For a smaller update, beginning an op takes a good part of the time.
constexpr int64_t kSmallBytes = 64 << 10;
constexpr int64_t kMostMembers = 256;

class Fuser {
 public:
  Fuser(Draft& draft, bool sums)
      : draft_(draft),
        sums_(sums),
        dtype_of_([&draft](BufferId id) { return draft.plan.buffers[id].type.dtype; }),
        chain_of_(draft.plan.buffers.size(), -1),
        is_sum_(draft.plan.buffers.size()) {}

  void run() {
    for (int index = 0; index < std::ssize(draft_.tasks); ++index) place(index);
    std::vector<bool> leaves = draft_.are_outputs();
    for (int index = 0; index < std::ssize(draft_.tasks); ++index) {
      for (const BufferId id : draft_.tasks[index].reads()) {
        if (id != kNoValue && chain_of_[id] >= 0 && sets_.find(chain_of_[id]) != sets_.find(index)) leaves[id] = true;
      }
    }
    std::vector<Draft::Task> tasks;
    tasks.reserve(draft_.tasks.size());
    for (int index = 0; index < std::ssize(draft_.tasks); ++index) {
      const Chain& chain = chains_[sets_.find(index)];
      if (chain.tasks.empty()) {
        tasks.push_back(std::move(draft_.tasks[index]));
      } else if (chain.tasks.back() == index) {
        tasks.push_back(fuse(chain, leaves));
      }
    }
    draft_.tasks = std::move(tasks);
  }

 private:
  struct Chain {
    std::vector<int> tasks;
    DType precision = DType::kFloat32;
    BufferId model = kNoValue;  // It lies as the results do that are not sums.
    Ints summed;
    bool open = true;  // Nothing else has read any of its results yet, so it can still move.
  };

  bool may_join(const Chain& chain, const Chain& other) const {
    const Draft::Task& a = draft_.tasks[chain.tasks.back()];
    const Draft::Task& b = draft_.tasks[other.tasks.back()];
    const Buffer& x = draft_.plan.buffers[chain.model];
    const Buffer& y = draft_.plan.buffers[other.model];
    return other.open && chain.precision == other.precision && a.phase == b.phase &&
           (chain.summed.empty() || other.summed.empty() || chain.summed == other.summed) &&
           chain.tasks.size() + other.tasks.size() <= kLongestChain &&
           chain.tasks.back() - other.tasks.back() <= 2 * kFusionReach && x.type.shape == y.type.shape &&
           x.layout == y.layout && x.turn == y.turn && x.mesh.first == y.mesh.first;
  }

  // Empty unless the task is a sum that can join the chain that makes its terms.
  Chain chain_for_sum(int index) {
    const Op& op = draft_.tasks[index].compute()->op;
    const std::optional<Ints> dims = summed_dims(draft_.plan, op);
    if (!dims || chain_of_[op.inputs[0]] < 0 || is_sum_[op.inputs[0]]) return {};
    Chain chain{
        {index}, dtype_of_(op.outputs[0]) == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32, op.inputs[0], *dims};
    return may_join(chain, chains_[sets_.find(chain_of_[op.inputs[0]])]) ? chain : Chain();
  }

  void place(int index) {
    const Draft::Task& task = draft_.tasks[index];
    sets_.add();
    Chain chain;
    if (const auto precision =
            task.compute() == nullptr ? std::nullopt : formula_precision(task.compute()->op, dtype_of_)) {
      chain = {{index}, *precision, task.writes()[0]};
    } else if (sums_ && task.compute() != nullptr) {
      chain = chain_for_sum(index);
    }
    if (!chain.tasks.empty()) chain_of_[task.writes()[0]] = index;
    chains_.emplace_back();
    // Before any chain joins, as one that is read in both ways must not.
    for (const BufferId id : task.reads()) {
      if (id != kNoValue && is_sum_[id]) chains_[sets_.find(chain_of_[id])].open = false;
    }
    if (!chain.summed.empty()) is_sum_[task.writes()[0]] = true;
    for (const BufferId id : task.reads()) {
      if (id == kNoValue || chain_of_[id] < 0 || sets_.find(chain_of_[id]) == sets_.find(index)) continue;
      Chain& other = chains_[sets_.find(chain_of_[id])];
      other.open = !chain.tasks.empty() && may_join(chain, other);
      if (!other.open) continue;
      chain.tasks.insert(chain.tasks.begin(), other.tasks.begin(), other.tasks.end());
      std::ranges::sort(chain.tasks);
      if (chain.summed.empty()) chain.summed = other.summed;
      sets_.unite(chain_of_[id], index);
    }
    chains_[sets_.find(index)] = std::move(chain);
  }

  Draft::Task fuse(const Chain& chain, const std::vector<bool>& leaves) {
    FormulaBuilder builder(chain.precision, dtype_of_);
    std::vector<BufferId> outputs;
    std::vector<BufferId> terms;
    std::vector<BufferId> sums;
    std::vector<Compute> parts;
    double seconds = 0;
    for (const int index : chain.tasks) {
      const Compute& part = parts.emplace_back(std::move(*draft_.tasks[index].compute()));
      seconds += part.seconds;
      if (is_sum_[part.op.outputs[0]]) {
        terms.push_back(part.op.inputs[0]);
        sums.push_back(part.op.outputs[0]);
        continue;
      }
      builder.append(part.op);
      // A kernel finds the shape that it sums over in its operands, and a fill has none.
      const bool gives_shape = !chain.summed.empty() && part.op.name == ops::kFull;
      if (leaves[part.op.outputs[0]] || index == chain.tasks.back() || gives_shape)
        outputs.push_back(part.op.outputs[0]);
    }
    const Compute& last = parts.back();
    terms.insert(terms.begin(), outputs.begin(), outputs.end());
    outputs.insert(outputs.end(), sums.begin(), sums.end());
    Compute fused{std::move(builder).finish(terms), {.mesh = last.loops.mesh}};
    if (!sums.empty()) {
      fused.op.name = ops::kFusedSums;
      fused.op.outputs = outputs;
      fused.op.args.insert(fused.op.args.end(), {std::ssize(sums), chain.summed});
    }
    fused.op.origin = last.op.origin;
    fused.op.module = last.op.module;
    fused.op.backward = last.op.backward;
    fused.seconds = seconds;
    draft_.fused[outputs[0]] = std::move(parts);
    return {std::move(fused), draft_.tasks[chain.tasks.back()].phase};
  }

  Draft& draft_;
  bool sums_;
  DTypeOf dtype_of_;
  DisjointSets sets_;          // Of tasks.
  std::vector<Chain> chains_;  // By set. Empty for a task that is in none.
  std::vector<int> chain_of_;  // By buffer: a task of the chain that writes it.
  std::vector<bool> is_sum_;   // By buffer, for those.
};

}  // namespace

void fuse_chains(Draft& draft, bool sums) { Fuser(draft, sums).run(); }

std::optional<Ints> summed_dims(const Plan& plan, const Op& op) {
  if (op.name != "aten::sum.dim_IntList" && op.name != "aten::sum") return std::nullopt;
  const TensorType& terms = plan.buffers[op.inputs[0]].type;
  const DType sum = plan.buffers[op.outputs[0]].type.dtype;
  const bool holds_terms = sum == terms.dtype || (sum == DType::kFloat32 && item_size(terms.dtype) == 2);
  if (terms.rank() == 0 || !is_floating(terms.dtype) || !holds_terms) return std::nullopt;
  Ints dims = op.name == "aten::sum" ? Ints() : dims_of(op.args[1], terms.shape.size());
  if (dims.empty()) {
    dims.resize(terms.shape.size());
    std::iota(dims.begin(), dims.end(), 0);
  }
  std::ranges::sort(dims);
  return dims;
}

std::map<BufferId, BufferId> replaced_operands(const std::map<BufferId, std::vector<Compute>>& fused) {
  std::map<BufferId, BufferId> replaced;
  for (const auto& [first, chain] : fused) {
    for (const Compute& part : chain) {
      if (!part.op.in_place()) continue;
      const auto earlier = replaced.find(part.op.inputs[0]);
      const bool continues = earlier != replaced.end() && std::ranges::any_of(chain, [&](const Compute& other) {
                               return other.op.outputs[0] == part.op.inputs[0];
                             });
      replaced[part.op.outputs[0]] = continues ? earlier->second : part.op.inputs[0];
    }
  }
  return replaced;
}

bool is_small_update(const Draft& draft, const Draft::Task& task) {
  return task.compute() != nullptr && task.compute()->op.name == ops::kFused && !task.is_backward() &&
         task.phase == Phase::kEpilogue && draft.plan.buffers[task.writes()[0]].largest_bytes(1) <= kSmallBytes;
}

void join_small_updates(Draft& draft) {
  std::map<std::tuple<size_t, Ints>, int> open;  // The latest batch, by stage and formula.
  std::vector<int> batch_of(draft.plan.buffers.size(), -1);
  std::vector<std::vector<int>> batches;
  std::vector<bool> closed;
  for (size_t index = draft.backward_start(); index < draft.tasks.size(); ++index) {
    const Draft::Task& task = draft.tasks[index];
    for (const BufferId id : task.reads()) {
      if (id != kNoValue && batch_of[id] >= 0) closed[batch_of[id]] = true;
    }
    if (!is_small_update(draft, task)) continue;
    int& batch = open.try_emplace({draft.stage_of(task.writes()[0]), task.compute()->op.arg<Ints>(kFusedFormula)}, -1)
                     .first->second;
    if (batch < 0 || closed[batch] || std::ssize(batches[batch]) == kMostMembers) {
      batch = static_cast<int>(batches.size());
      batches.emplace_back();
      closed.push_back(false);
    }
    batches[batch].push_back(static_cast<int>(index));
    for (const BufferId id : task.writes()) batch_of[id] = batch;
  }

  std::vector<bool> joined(draft.tasks.size());
  for (const std::vector<int>& batch : batches) {
    Compute& last = *draft.tasks[batch.back()].compute();
    for (const int index : std::span(batch).first(batch.size() - 1)) {
      join_members(last.op, draft.tasks[index].compute()->op);
      last.seconds += draft.tasks[index].compute()->seconds;
      joined[index] = true;
    }
  }
  std::erase_if(draft.tasks, [&](const Draft::Task& task) { return joined[&task - draft.tasks.data()]; });
}

void carry_casts(Draft& draft, const std::vector<int>& successors) {
  Plan& plan = draft.plan;
  std::map<BufferId, int> weights;
  for (int index = 0; index < std::ssize(successors); ++index) {
    const Binding& input = plan.inputs[index];
    if (input.weight && !input.kept && successors[index] >= 0) weights[input.buffer] = index;
  }
  const std::vector<int> makers = draft.makers();
  std::vector<int> places(draft.tasks.size());
  for (int index = 0; index < std::ssize(draft.tasks); ++index) {
    places[index] = 2 * index;
    Draft::Task& task = draft.tasks[index];
    if (task.phase != Phase::kPrologue || task.compute() == nullptr || task.compute()->op.name != ops::kCast) continue;
    const auto weight = weights.find(task.reads()[0]);
    if (weight == weights.end() || item_size(plan.buffers[task.writes()[0]].type.dtype) != 2) continue;
    const int successor = successors[weight->second];
    const BufferId updated = plan.outputs[successor].buffer;
    const Compute* update = makers[updated] <= index ? nullptr : draft.tasks[makers[updated]].compute();
    if (update == nullptr || !is_pointwise(update->op) || plan.buffers[updated] != plan.buffers[weight->first])
      continue;

    plan.inputs.push_back({task.writes()[0], false, false, weight->second});
    task.reads()[0] = updated;
    task.writes()[0] = draft.add_twin(task.writes()[0]);
    plan.outputs.push_back({task.writes()[0], false, true, successor});
    task.phase = draft.tasks[makers[updated]].phase;
    places[index] = 2 * makers[updated] + 1;
    weights.erase(weight);
  }
  draft.sort_tasks(places);
}

void accumulate_in_matmuls(Draft& draft) {
  if (draft.plan.turns == 1) return;
  const std::vector<int> makers = draft.makers();
  std::vector<int> readers(makers.size());
  for (const Draft::Task& task : draft.tasks) {
    for (const BufferId id : task.reads()) {
      if (id != kNoValue) ++readers[id];
    }
  }
  for (Draft::Task& task : draft.tasks) {
    Compute* leave = task.compute();
    if (leave == nullptr || leave->op.name != ops::kLeaveTurn) continue;
    const Buffer& terms = draft.plan.buffers[leave->op.inputs[0]];
    if (!terms.turn->is_partial() || terms.turn->reduction != Reduction::kSum || terms.type.rank() != 2) continue;
    auto sole_maker = [&](BufferId id) -> const Compute* {
      const bool is_sole = readers[id] == 1 && makers[id] >= 0 && draft.tasks[makers[id]].phase == task.phase;
      return is_sole ? draft.tasks[makers[id]].compute() : nullptr;
    };
    bool transposed = false;
    const Compute* maker = sole_maker(leave->op.inputs[0]);
    for (; maker != nullptr && maker->op.name == ops::kPermute; maker = sole_maker(maker->op.inputs[0]))
      transposed = transposed != (dims_of(maker->op.args[1], 2)[0] == 1);
    if (maker == nullptr || maker->op.name != "aten::mm") continue;
    // Under autocast the sum is wider than the operands.
    if (draft.plan.buffers[maker->op.inputs[0]].type.dtype != terms.type.dtype) continue;

    Compute both = *maker;
    both.op.name = ops::kLeaveTurn;
    both.op.args.emplace_back(transposed);
    both.op.outputs = leave->op.outputs;
    draft.fused[both.op.outputs[0]] = {*maker, *leave};
    *leave = std::move(both);
  }
  draft.remove_dead_tasks();
}

}  // namespace meshwright
