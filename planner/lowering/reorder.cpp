#include "planner/lowering/reorder.h"

#include <algorithm>
#include <functional>
#include <numeric>

#include "planner/lowering/small_updates.h"

namespace meshwright {
namespace {

// So many matmuls or their like pass between a gradient's reduction and its use.
constexpr int kReductionLead = 4;

// Gives each of the tasks from `begin` up to `end` that `may_wait` the place of its first reader.
template <class MayWait>
void put_off(const Draft& draft, size_t begin, size_t end, std::vector<int>& places, MayWait may_wait) {
  const int last = static_cast<int>(draft.tasks.size());
  std::vector<int> first_read(draft.plan.buffers.size(), last);
  for (size_t index = draft.tasks.size(); index-- > begin;) {
    const Draft::Task& task = draft.tasks[index];
    if (index < end && may_wait(index)) {
      places[index] = last;
      for (const BufferId id : task.writes())
        places[index] = std::min(places[index], id == kNoValue ? last : first_read[id]);
    }
    for (const BufferId id : task.reads()) {
      if (id != kNoValue) first_read[id] = std::min(first_read[id], places[index]);
    }
  }
}

std::vector<int> own_places(const Draft& draft) {
  std::vector<int> places(draft.tasks.size());
  std::iota(places.begin(), places.end(), 0);
  return places;
}

}  // namespace

// In a chain a gradient is ready only after the last micro-batch, and in a pipeline an update would hold up the next
// stage.
void hoist_updates(Draft& draft, bool tight) {
  const std::vector<Draft::Task>& tasks = draft.tasks;
  const auto backward = static_cast<int>(draft.backward_start());
  const auto count = static_cast<int>(tasks.size());
  if (draft.plan.micro_batches > 1 || draft.plan.stages.size() > 1 || backward == count) return;
  const int updates = static_cast<int>(
      std::find_if(tasks.rbegin(), tasks.rend(), std::mem_fn(&Draft::Task::is_backward)).base() - tasks.begin());
  const std::vector<int> makers = draft.makers();
  const std::vector<BufferId> owners = draft.owners();
  const std::vector<bool> held = draft.are_outputs();
  std::vector<int> heavy;
  std::vector<int> places = own_places(draft);
  std::vector<int> last_read(owners.size(), -1);
  std::vector<bool> has_gradient(count);
  for (int index = 0; index < count; ++index) {
    const Draft::Task& task = tasks[index];
    has_gradient[index] = index >= backward && index < updates;
    if (index < updates && task.compute() != nullptr && task.compute()->flops > 0) heavy.push_back(index);
    if (index >= updates) places[index] = backward;
    for (const BufferId id : task.reads()) {
      if (id == kNoValue || index < updates) continue;
      const int maker = makers[id];
      int ready = maker < 0 ? 0 : places[maker];
      if (maker >= backward && tasks[maker].communicates()) {
        const auto lead = std::ranges::upper_bound(heavy, ready) - heavy.begin() + kReductionLead;
        ready = tight && !held[id] && lead < std::ssize(heavy) ? heavy[lead] : count;
      }
      places[index] = std::max({places[index], ready, last_read[owners[id]]});
      has_gradient[index] = has_gradient[index] || (maker >= 0 && has_gradient[maker]);
    }
    if (index >= updates && is_small_update(draft, task)) places[index] = count;  // There they are joined.
    for (const BufferId id : task.reads()) {
      if (id != kNoValue) last_read[owners[id]] = std::max(last_read[owners[id]], places[index]);
    }
  }
  // What needs no gradient, such as a slice of a weight, would only wait for one.
  put_off(draft, updates, count, places, [&](size_t index) { return !has_gradient[index]; });
  draft.sort_tasks(places);
}

void postpone_conversions(Draft& draft) {
  const size_t backward = draft.backward_start();
  const std::vector<int> makers = draft.makers();
  const std::vector<BufferId> owners = draft.owners();
  const bool one_pass = draft.plan.micro_batches == 1;
  std::vector<bool> is_weight(owners.size());
  for (const Binding& input : draft.plan.inputs) is_weight[input.buffer] = input.weight;
  for (const Binding& output : draft.plan.outputs) {
    if (output.weight && makers[output.buffer] < static_cast<int>(backward)) is_weight[owners[output.buffer]] = true;
  }
  for (size_t index = 0; index < draft.tasks.size(); ++index) {
    Draft::Task& task = draft.tasks[index];
    if (task.phase == Phase::kPrologue && task.compute() != nullptr && task.reads().size() == 1 &&
        task.writes().size() == 1) {
      is_weight[task.writes()[0]] = task.reads()[0] != kNoValue && is_weight[owners[task.reads()[0]]];
    }
    if (task.boxing() == nullptr || task.boxing()->joins_stages()) continue;
    const BufferId source = owners[task.reads()[0]];
    const bool is_saved = index >= backward && makers[source] < static_cast<int>(backward);
    is_weight[task.writes()[0]] = is_weight[source];
    if (one_pass ? is_saved || is_weight[source] : is_saved && repeats(task.phase)) task.just_in_time = true;
  }
  if (!one_pass) return;
  std::vector<int> places = own_places(draft);
  put_off(draft, 0, draft.tasks.size(), places,
          [&](size_t index) { return draft.tasks[index].phase == Phase::kPrologue; });
  for (Draft::Task& task : draft.tasks) task.phase = Phase::kEpilogue;
  draft.sort_tasks(places);
}

}  // namespace meshwright
