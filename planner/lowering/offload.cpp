#include "planner/lowering/offload.h"

#include <algorithm>
#include <set>

#include "ops/indexing.h"
#include "ops/offloading.h"
#include "planner/lowering/absences.h"

namespace meshwright {
namespace {

class Spiller {
 public:
  Spiller(Draft& draft, const std::vector<int>& successors, const CostModel& costs)
      : draft_(draft),
        costs_(costs),
        absences_(draft, successors),
        makers_(draft.makers()),
        owners_(draft.owners()),
        is_output_(draft.are_outputs()),
        readers_(owners_.size()),
        works_there_(draft.tasks.size()),
        after_(draft.tasks.size()) {
    for (int index = 0; index < std::ssize(draft.tasks); ++index) {
      for (const BufferId id : draft.tasks[index].reads()) {
        if (id != kNoValue) readers_[id].push_back(index);
      }
    }
  }

  std::vector<bool> run(const std::vector<int64_t>& wanted, int64_t most_operand_bytes) {
    std::vector<int64_t> targets;
    for (size_t stage = 0; stage < wanted.size(); ++stage)
      targets.push_back(absences_.peak_bytes(stage) - wanted[stage]);
    for (int index = static_cast<int>(draft_.tasks.size()); index-- > 0;) {
      const Compute* compute = draft_.tasks[index].compute();
      if (compute == nullptr) continue;
      const size_t stage = stage_at(draft_.plan, compute->loops.mesh.first);
      if (wanted[stage] > 0 && (serves_table(compute->op) || is_worth_streaming(index, most_operand_bytes)))
        work_there(index);
    }
    std::vector<bool> exhausted;
    for (size_t stage = 0; stage < wanted.size(); ++stage)
      exhausted.push_back(!absences_.lower_to(stage, targets[stage]));
    rewrite();
    return exhausted;
  }

 private:
  Buffer& buffer(BufferId id) { return draft_.plan.buffers[id]; }

  // Nothing needs it or its later versions whole.
  bool is_table(BufferId id) {
    if (owners_[id] != id || buffer(id).micro_batch || buffer(id).type.elements() == 0) return false;
    return std::ranges::all_of(readers_[id], [&](int reader) {
      const Compute* compute = draft_.tasks[reader].compute();
      if (compute == nullptr || !ops::is<ops::RowAccess>(compute->op)) return false;
      const Op& op = compute->op;
      return op.inputs[0] == id && std::ranges::count(op.inputs, id) == 1 &&
             (!ops::is<ops::AddListedRows>(op) || is_table(op.outputs[0]));
    });
  }
  // Sums of rows that begin as zeros, as in coalescing, are no table.
  bool outlives_run(BufferId id) {
    return makers_[id] < 0 || is_output_[id] || std::ranges::any_of(readers_[id], [&](int reader) {
             const Op& op = draft_.tasks[reader].compute()->op;
             return ops::is<ops::AddListedRows>(op) && outlives_run(op.outputs[0]);
           });
  }
  bool serves_table(const Op& op) {
    return ops::is<ops::RowAccess>(op) && !op.backward && is_table(op.inputs[0]) && outlives_run(op.inputs[0]);
  }

  bool makes_table(const Op& op) {
    return std::ranges::any_of(op.outputs, [&](BufferId id) { return !readers_[id].empty() && is_table(id); });
  }

  bool is_worth_streaming(int index, int64_t most_operand_bytes) {
    const Draft::Task& task = draft_.tasks[index];
    const Op& op = task.compute()->op;
    if (repeats(task.phase) || !ops::can_stream(draft_.plan, op)) return false;
    const int64_t bytes = buffer(op.outputs[0]).largest_bytes(1);
    auto leaves = [&](BufferId id) {
      return (is_output_[id] && !op.backward) ||
             std::ranges::any_of(readers_[id], [&](int reader) { return works_there_[reader]; });
    };
    const bool is_large = bytes * std::ssize(op.outputs) > most_operand_bytes;
    return std::ranges::all_of(op.outputs, leaves) && (is_large || makes_table(op));
  }

  bool is_there(const Op& op, size_t input) {
    return ops::is<ops::RowAccess>(op) ? input == 0 : buffer(op.inputs[input]).type.elements() > 1;
  }
  static bool writes_there(const Op& op) { return !ops::is<ops::RowAccess>(op) || ops::is<ops::AddListedRows>(op); }

  void work_there(int index) {
    works_there_[index] = true;
    Compute& compute = *draft_.tasks[index].compute();
    const Op& op = compute.op;
    std::vector<BufferId> operands = writes_there(op) ? op.outputs : std::vector<BufferId>();
    for (const BufferId id : operands) absences_.remove(id);
    for (size_t input = 0; input < op.inputs.size(); ++input) {
      if (!is_there(op, input)) continue;
      const BufferId owner = owners_[operands.emplace_back(op.inputs[input])];
      makers_[owner] < 0 ? absences_.remove(owner) : absences_.choose(owner);
    }
    if (ops::is<ops::RowAccess>(op)) {
      const Buffer& ids = buffer(op.inputs[1]);
      compute.seconds += costs_.cached_rows(ids.type, buffer(op.inputs[0]).layout, ids.layout, ids.micro_batch);
      return;
    }
    // A table that is made from nothing is made only as its rows are needed.
    if (makes_table(op)) return void(compute.seconds = 0);
    for (const BufferId id : operands)
      compute.seconds += costs_.offloading(static_cast<double>(buffer(id).largest_bytes(1))).seconds();
  }

  bool is_born_there(BufferId owner) const {
    if (!absences_.is_chosen(owner)) return false;
    return makers_[owner] < 0 || (works_there_[makers_[owner]] && writes_there(given_[makers_[owner]].compute()->op));
  }

  BufferId twin(BufferId id, bool offloaded) {
    const BufferId made = draft_.add_twin(id);
    buffer(made).offloaded = offloaded;
    return made;
  }
  Draft::Task copy_out(BufferId source, Phase phase) {
    return {Boxing{BoxingKind::kOffload, 0, {{source, twin(source, true)}}, Boxing::kOffloadLane}, phase};
  }

  // The buffer's copy in the next tier, which is made as early as it can be.
  BufferId home_of(BufferId id, Phase phase) {
    if (owners_[id] == id && is_born_there(id)) return id;
    if (const auto known = homes_.find(id); known != homes_.end()) return known->second;
    if (is_born_there(owners_[id])) {
      Draft::Task task = copy_out(on_device(id, -1, phase), phase);
      return homes_[id] = draft_.tasks.emplace_back(std::move(task)).writes()[0];
    }
    const int settled = absences_.settled_at(id);
    const Phase own = settled == makers_[id] && (buffer(id).micro_batch || !repeats(given_[settled].phase))
                          ? given_[settled].phase
                          : Phase::kEpilogue;
    return homes_[id] = after_[settled].emplace_back(copy_out(id, own)).writes()[0];
  }

  // A twin of the buffer that has come back for the given time.
  BufferId on_device(BufferId id, int time, Phase phase) {
    const std::tuple key(id, time, phase);
    if (const auto known = twins_.find(key); known != twins_.end()) return known->second;
    const BufferId result = twin(id, false);
    if (repeats(phase) && !buffer(result).micro_batch) buffer(result).micro_batch = Sbp::broadcast();
    Draft::Task task{Boxing{BoxingKind::kFetch, 0, {{id, result}}, Boxing::kFetchLane}, phase, true};
    if (owners_[id] == id || (is_output_[id] && !is_born_there(owners_[id]))) {
      task.reads()[0] = home_of(id, phase);
    } else {
      task = {given_[makers_[id]].action, phase};
      task.reads()[0] = on_device(task.reads()[0], time, phase);
      task.writes()[0] = result;
    }
    draft_.tasks.push_back(std::move(task));
    return twins_[key] = result;
  }

  void redirect(Draft::Task& task, int index) {
    for (size_t input = 0; input < task.reads().size() && !task.is_view(); ++input) {
      BufferId& id = task.reads()[input];
      if (id == kNoValue || !absences_.is_chosen(owners_[id])) continue;
      const int time = absences_.returns_by(owners_[id], index);
      if (works_there_[index] && is_there(given_[index].compute()->op, input)) {
        id = home_of(id, task.phase);
      } else if (is_born_there(owners_[id]) || (time > 0 && !Absences::begins_early(task))) {
        id = on_device(id, time, task.phase);
      }
    }
  }

  void rewrite() {
    given_ = std::exchange(draft_.tasks, {});
    std::vector<size_t> ends;
    for (int index = 0; index < std::ssize(given_); ++index) {
      Draft::Task task = given_[index];
      redirect(task, index);
      draft_.tasks.push_back(std::move(task));
      ends.push_back(draft_.tasks.size());
    }
    std::set<BufferId> taken;
    for (const Binding& input : draft_.plan.inputs) {
      if (input.kept) taken.insert(input.buffer);
    }
    for (Binding& output : draft_.plan.outputs) {
      if (!absences_.is_chosen(owners_[output.buffer])) continue;
      BufferId home = home_of(output.buffer, Phase::kEpilogue);
      if (!taken.insert(home).second) {
        Draft::Task task = copy_out(on_device(output.buffer, -1, Phase::kEpilogue), Phase::kEpilogue);
        home = draft_.tasks.emplace_back(std::move(task)).writes()[0];
      }
      output.buffer = home;
    }
    for (BufferId id = 0; id < std::ssize(owners_); ++id) buffer(id).offloaded = owners_[id] == id && is_born_there(id);

    std::vector<Draft::Task> rewritten = std::exchange(draft_.tasks, {});
    auto next = rewritten.begin();
    for (size_t index = 0; index < given_.size(); ++index) {
      for (; next != rewritten.begin() + static_cast<int>(ends[index]); ++next)
        draft_.tasks.push_back(std::move(*next));
      std::ranges::move(after_[index], std::back_inserter(draft_.tasks));
    }
    std::move(next, rewritten.end(), std::back_inserter(draft_.tasks));
    draft_.remove_dead_tasks();
  }

  Draft& draft_;
  const CostModel& costs_;
  Absences absences_;
  // By buffer, for those that the draft came with.
  std::vector<int> makers_;
  std::vector<BufferId> owners_;
  std::vector<bool> is_output_;
  std::vector<std::vector<int>> readers_;
  // Likewise by task.
  std::vector<Draft::Task> given_;
  std::vector<bool> works_there_;
  std::vector<std::vector<Draft::Task>> after_;

  std::map<BufferId, BufferId> homes_;
  std::map<std::tuple<BufferId, int, Phase>, BufferId> twins_;
};

}  // namespace

std::vector<bool> offload(Draft& draft, const MemoryOptions& memory, const std::vector<int>& successors,
                          const CostModel& costs, int64_t most_operand_bytes) {
  return Spiller(draft, successors, costs).run(memory.offloaded, most_operand_bytes);
}

}  // namespace meshwright
