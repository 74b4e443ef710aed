#include "planner/lowering/lookups.h"

#include <numeric>

#include "ops/indexing.h"
#include "ops/routing.h"

namespace meshwright {
namespace {

// Its kernel takes a table of which a rank has one run of rows.
bool may_join(const Draft& draft, const Draft::Task& task) {
  const Compute* compute = task.compute();
  if (compute == nullptr || !ops::is<ops::Embedding>(compute->op)) return false;
  const Op& op = compute->op;
  const Buffer& table = draft.plan.buffers[op.inputs[ops::RowAccess::kTable]];
  return ops::Embedding{{op}}.has_sparse_gradient() && table.layout.size() == 1 && table.layout[0].outer <= 1 &&
         table.type.elements() > 0 && !table.offloaded && !ops::routed_axis(draft.plan.buffers, op);
}

// Adds the tasks after `first` that make the buffer. False if one of them computes.
bool collect_makers(const Draft& draft, const std::vector<int>& makers, BufferId id, int first,
                    std::vector<int>& found) {
  for (; makers[id] > first; id = draft.tasks[makers[id]].reads()[0]) {
    const Draft::Task& task = draft.tasks[makers[id]];
    if (task.phase != draft.tasks[first].phase || (task.compute() != nullptr && !task.is_view())) return false;
    found.push_back(makers[id]);
  }
  return makers[id] < first;
}

}  // namespace

void share_exchanges(Draft& draft, const std::vector<bool>& serves_table) {
  const std::vector<int> makers = draft.makers();
  std::vector<int> places(draft.tasks.size());
  std::iota(places.begin(), places.end(), 0);
  for (const Draft::Task& task : draft.tasks) {
    if (!task.communicates() || task.just_in_time || !serves_table[task.reads()[0]]) continue;
    std::vector<int> views;
    int maker = makers[task.reads()[0]];
    for (; maker >= 0 && draft.tasks[maker].is_view() && draft.tasks[maker].phase == task.phase;
         maker = makers[draft.tasks[maker].reads()[0]])
      views.push_back(maker);
    if (maker < 0 || draft.tasks[maker].phase != task.phase) continue;
    for (const int view : views) places[view] = maker;
  }
  draft.sort_tasks(places);
}

void join_lookups(Draft& draft) {
  const std::vector<int> makers = draft.makers();
  std::vector<int> places(draft.tasks.size());
  std::iota(places.begin(), places.end(), 0);
  for (int& place : places) place *= 2;
  std::vector<std::vector<int>> batches;
  for (int index = 0; index < std::ssize(draft.tasks); ++index) {
    const Draft::Task& task = draft.tasks[index];
    if (!may_join(draft, task)) continue;
    std::vector<int> early;
    auto suits = [&](const std::vector<int>& batch) {
      const Draft::Task& first = draft.tasks[batch[0]];
      return batch.size() < ops::Embeddings::kMostTables && first.phase == task.phase &&
             draft.stage_of(first.writes()[0]) == draft.stage_of(task.writes()[0]) &&
             draft.plan.buffers[first.writes()[0]].micro_batch.has_value() ==
                 draft.plan.buffers[task.writes()[0]].micro_batch.has_value() &&
             std::ranges::all_of(task.reads(),
                                 [&](BufferId id) { return collect_makers(draft, makers, id, batch[0], early); });
    };
    if (batches.empty() || !suits(batches.back())) {
      batches.push_back({index});
      continue;
    }
    for (const int maker : early) places[maker] = std::min(places[maker], 2 * batches.back()[0] - 1);
    batches.back().push_back(index);
  }

  const int gone = 2 * static_cast<int>(places.size());
  for (const std::vector<int>& batch : batches) {
    if (batch.size() == 1) continue;
    Compute& first = *draft.tasks[batch[0]].compute();
    Compute joined{{.name = ops::Embeddings::kName, .origin = first.op.origin, .module = first.op.module},
                   {.mesh = first.loops.mesh}};
    for (const int index : batch) {
      const Compute& member = *draft.tasks[index].compute();
      std::ranges::copy(member.op.inputs, std::back_inserter(joined.op.inputs));
      joined.op.outputs.push_back(member.op.outputs[0]);
      joined.seconds += member.seconds;
      if (index != batch[0]) places[index] = gone;
    }
    joined.op.args = {TensorListArg{static_cast<int>(joined.op.inputs.size())}};
    first = std::move(joined);
  }
  draft.sort_tasks(places);
  draft.tasks.resize(draft.tasks.size() - std::ranges::count(places, gone));
}

}  // namespace meshwright
