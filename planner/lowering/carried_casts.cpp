#include "planner/lowering/carried_casts.h"

#include "ops/formula.h"
#include "ops/layouts.h"

namespace meshwright {

void carry_casts(Draft& draft, const std::vector<int>& successors) {
  Plan& plan = draft.plan;
  std::map<BufferId, int> weights;
  for (int index = 0; index < std::ssize(successors); ++index) {
    const Binding& input = plan.inputs[index];
    if (input.weight && (input.kept || successors[index] >= 0)) weights[input.buffer] = index;
  }
  const std::vector<int> makers = draft.makers();
  std::vector<int> places(draft.tasks.size());
  const int gone = 2 * static_cast<int>(places.size());
  for (int index = 0; index < std::ssize(draft.tasks); ++index) {
    places[index] = 2 * index;
    Draft::Task& task = draft.tasks[index];
    if (task.phase != Phase::kPrologue || task.compute() == nullptr || !ops::is<ops::Cast>(task.compute()->op))
      continue;
    const auto weight = weights.find(task.reads()[0]);
    if (weight == weights.end() || item_size(plan.buffers[task.writes()[0]].type.dtype) != 2) continue;
    if (plan.inputs[weight->second].kept) {
      // The script could write to a copy that it holds.
      if (std::ranges::count(plan.outputs, task.writes()[0], &Binding::buffer) > 0) continue;
      plan.inputs.push_back({task.writes()[0], false, true, weight->second});
      places[index] = gone;
      weights.erase(weight);
      continue;
    }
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
  draft.tasks.resize(draft.tasks.size() - std::ranges::count(places, gone));
}

}  // namespace meshwright
