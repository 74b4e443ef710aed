#include "planner/lowering/fusion.h"

#include <algorithm>

#include "autoparallel/analysis/fusing.h"
#include "base/disjoint_sets.h"
#include "ops/formula.h"
#include "ops/fused.h"
#include "ops/reductions.h"
#include "ops/sources.h"

namespace meshwright {
namespace {

// A longer chain's tiles would no longer fit the first-level cache.
constexpr size_t kLongestChain = 40;

class Fuser {
 public:
  explicit Fuser(Draft& draft)
      : draft_(draft),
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
           x.layout == y.layout && x.micro_batch == y.micro_batch && x.mesh.first == y.mesh.first;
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
    } else if (task.compute() != nullptr) {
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
      const bool gives_shape = !chain.summed.empty() && ops::is<ops::Full>(part.op);
      if (leaves[part.op.outputs[0]] || index == chain.tasks.back() || gives_shape)
        outputs.push_back(part.op.outputs[0]);
    }
    const Compute& last = parts.back();
    terms.insert(terms.begin(), outputs.begin(), outputs.end());
    outputs.insert(outputs.end(), sums.begin(), sums.end());
    Compute fused{std::move(builder).finish(terms), {.mesh = last.loops.mesh}};
    if (!sums.empty()) ops::Fused::add_sums(fused.op, sums, chain.summed);
    fused.op.origin = last.op.origin;
    fused.op.module = last.op.module;
    fused.op.backward = last.op.backward;
    fused.seconds = seconds;
    draft_.fused[outputs[0]] = std::move(parts);
    return {std::move(fused), draft_.tasks[chain.tasks.back()].phase};
  }

  Draft& draft_;
  DTypeOf dtype_of_;
  DisjointSets sets_;          // Of tasks.
  std::vector<Chain> chains_;  // By set. Empty for a task that is in none.
  std::vector<int> chain_of_;  // By buffer: a task of the chain that writes it.
  std::vector<bool> is_sum_;   // By buffer, for those.
};

}  // namespace

void fuse_chains(Draft& draft) { Fuser(draft).run(); }

std::optional<Ints> summed_dims(const Plan& plan, const Op& op) {
  if (!ops::is<ops::Sum>(op)) return std::nullopt;
  const TensorType& terms = plan.buffers[op.inputs[0]].type;
  const DType sum = plan.buffers[op.outputs[0]].type.dtype;
  const bool holds_terms = sum == terms.dtype || (sum == DType::kFloat32 && item_size(terms.dtype) == 2);
  if (terms.rank() == 0 || !is_floating(terms.dtype) || !holds_terms) return std::nullopt;
  return ops::Sum{{op}}.dims(terms.shape.size());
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

}  // namespace meshwright
