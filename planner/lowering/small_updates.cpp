#include "planner/lowering/small_updates.h"

#include <algorithm>

#include "ops/fused.h"

namespace meshwright {
namespace {

// For a smaller update, beginning an op takes a good part of the time.
constexpr int64_t kSmallBytes = 64 << 10;
constexpr int64_t kMostMembers = 256;

}  // namespace

bool is_small_update(const Draft& draft, const Draft::Task& task) {
  return task.compute() != nullptr && ops::is_fused_without_sums(task.compute()->op) && !task.is_backward() &&
         task.phase == Phase::kEpilogue && draft.plan.buffers[task.writes()[0]].largest_bytes(1) <= kSmallBytes;
}

void join_small_updates(Draft& draft) {
  std::map<std::tuple<size_t, int, Ints>, int> open;  // The latest batch, by stage, sole rank and formula.
  std::vector<int> batch_of(draft.plan.buffers.size(), -1);
  std::vector<std::vector<int>> batches;
  std::vector<bool> closed;
  for (size_t index = draft.backward_start(); index < draft.tasks.size(); ++index) {
    const Draft::Task& task = draft.tasks[index];
    for (const BufferId id : task.reads()) {
      if (id != kNoValue && batch_of[id] >= 0) closed[batch_of[id]] = true;
    }
    if (!is_small_update(draft, task)) continue;
    const BufferId result = task.writes()[0];
    const std::tuple kind(draft.stage_of(result), draft.plan.buffers[result].sole_rank(),
                          ops::Fused{{task.compute()->op}}.code());
    int& batch = open.try_emplace(kind, -1).first->second;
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
      ops::Fused::join_members(last.op, draft.tasks[index].compute()->op);
      last.seconds += draft.tasks[index].compute()->seconds;
      joined[index] = true;
    }
  }
  std::erase_if(draft.tasks, [&](const Draft::Task& task) { return joined[&task - draft.tasks.data()]; });
}

}  // namespace meshwright
