#include "planner/lowering/draft.h"

#include <algorithm>
#include <functional>
#include <numeric>

namespace meshwright {

std::span<BufferId> Draft::Task::reads() {
  if (compute() != nullptr) return compute()->op.inputs;
  return {&std::get<Boxing>(action).conversions[0].from, 1};
}

std::span<BufferId> Draft::Task::writes() {
  if (compute() != nullptr) return compute()->op.outputs;
  return {&std::get<Boxing>(action).conversions[0].to, 1};
}

BufferId Draft::add(Buffer buffer, ValueId value) {
  plan.buffers.push_back(std::move(buffer));
  values.push_back(value);
  return static_cast<BufferId>(plan.buffers.size() - 1);
}

BufferId Draft::add_twin(BufferId buffer) {
  const BufferId twin = add(plan.buffers[buffer], values[buffer]);
  plan.buffers[twin].strides.clear();
  return twin;
}

std::vector<int> Draft::makers() const {
  std::vector<int> found(plan.buffers.size(), -1);
  for (int index = 0; index < std::ssize(tasks); ++index) {
    for (const BufferId buffer : tasks[index].writes()) {
      if (buffer != kNoValue) found[buffer] = index;
    }
  }
  return found;
}

std::vector<BufferId> Draft::owners() const {
  std::vector<BufferId> found(plan.buffers.size());
  std::iota(found.begin(), found.end(), 0);
  for (const Task& task : tasks) {
    if (task.is_view()) found[task.writes()[0]] = found[task.reads()[0]];
  }
  return found;
}

std::vector<bool> Draft::are_outputs() const {
  std::vector<bool> found(plan.buffers.size());
  for (const Binding& output : plan.outputs) found[output.buffer] = true;
  return found;
}

size_t Draft::backward_start() const {
  return std::ranges::find_if(tasks,
                              [&](const Task& task) {
                                return task.phase >= Phase::kBackward && (plan.micro_batches > 1 || task.is_backward());
                              }) -
         tasks.begin();
}

void Draft::sort_tasks(const std::vector<int>& keys) {
  std::vector<int> order(tasks.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](int index) { return keys[index]; });
  std::vector<Task> sorted;
  sorted.reserve(order.size());
  for (const int index : order) sorted.push_back(std::move(tasks[index]));
  tasks = std::move(sorted);
}

// A task without results is a check.
void Draft::remove_dead_tasks() {
  std::vector<bool> needed = are_outputs();
  auto is_live = [&](const Task& task) {
    return task.writes().empty() ||
           std::ranges::any_of(task.writes(), [&](BufferId id) { return id != kNoValue && needed[id]; });
  };
  for (auto task = tasks.rbegin(); task != tasks.rend(); ++task) {
    if (!is_live(*task)) continue;
    for (const BufferId buffer : task->reads()) {
      if (buffer != kNoValue) needed[buffer] = true;
    }
  }
  std::erase_if(tasks, std::not_fn(is_live));
}

}  // namespace meshwright
