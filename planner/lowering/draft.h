#pragma once

#include <algorithm>
#include <map>
#include <utility>

#include "planner/stages/phases.h"

namespace meshwright {

inline size_t stage_at(const Plan& plan, int rank) {
  const auto later = std::ranges::upper_bound(plan.stages, rank, {}, [](const Stage& each) { return each.mesh.first; });
  return later - plan.stages.begin() - 1;
}

// A plan whose instructions still stand in one list for all stages, each conversion alone and right before its first
// use, and in which nothing waits.
struct Draft {
  struct Task {
    std::variant<Compute, Boxing> action;
    Phase phase = Phase::kEpilogue;  // For a conversion, the last in which it may begin.
    bool just_in_time = false;       // Its result would only hold memory if it began early.

    // Null if it is of the other kind.
    Compute* compute() { return std::get_if<Compute>(&action); }
    const Compute* compute() const { return std::get_if<Compute>(&action); }
    const Boxing* boxing() const { return std::get_if<Boxing>(&action); }
    bool is_view() const { return compute() != nullptr && compute()->view; }
    bool is_backward() const { return compute() != nullptr && compute()->op.backward; }
    bool communicates() const { return boxing() != nullptr && meshwright::communicates(boxing()->kind); }

    // These may hold kNoValue.
    std::span<BufferId> reads();
    std::span<BufferId> writes();
    std::span<const BufferId> reads() const { return const_cast<Task*>(this)->reads(); }
    std::span<const BufferId> writes() const { return const_cast<Task*>(this)->writes(); }
  };

  Plan plan;                    // Its stages have only their meshes.
  std::vector<Task> tasks;      // In order of phase.
  std::vector<ValueId> values;  // By buffer: the analysis's value that it holds.
  // The ops that a fused one stands for, by the first buffer that each of its members writes.
  std::map<BufferId, std::vector<Compute>> fused;

  // Adds the buffers and boxings that bring `source` into `wanted`, on its own mesh, and returns the last.
  template <class Emit>
  BufferId convert(BufferId source, const Layout& wanted, const std::optional<Sbp>& micro_batch, Emit emit) {
    const Buffer start = plan.buffers[source];
    for (Hops hops(start.layout, wanted, start.mesh); hops.next();) {
      const BufferId result =
          add({start.type, {hops.after().begin(), hops.after().end()}, start.mesh, micro_batch}, values[source]);
      emit(Boxing{hops.kind(), hops.axis(), {{std::exchange(source, result), result}}});
    }
    return source;
  }

  BufferId add(Buffer buffer, ValueId value = kNoValue);
  // Another buffer like this one, and row-major.
  BufferId add_twin(BufferId buffer);
  size_t stage_of(BufferId buffer) const { return stage_at(plan, plan.buffers[buffer].mesh.first); }

  // By buffer: the task that writes it, or -1.
  std::vector<int> makers() const;
  // By buffer: the one that it is a view of, or else itself.
  std::vector<BufferId> owners() const;
  std::vector<bool> are_outputs() const;
  // The first task of the backward pass, or the count of tasks.
  size_t backward_start() const;
  // Keeps the order of those with equal keys.
  void sort_tasks(const std::vector<int>& keys);
  void remove_dead_tasks();
};

}  // namespace meshwright
