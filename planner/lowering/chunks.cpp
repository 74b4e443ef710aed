#include "planner/lowering/chunks.h"

#include <algorithm>
#include <bit>
#include <set>

#include "base/disjoint_sets.h"
#include "ops/micro_batches.h"

namespace meshwright {
namespace {

constexpr int64_t kLeastRows = 64;
constexpr int64_t kLeastWidening = 2;
// A stretch that gains less than this part of what the best does is not what fills the memory.
constexpr int64_t kLeastShare = 16;

class Chunker {
 public:
  Chunker(Draft& draft, const StepAnalysis& analysis, const CostModel& costs)
      : draft_(draft),
        analysis_(analysis),
        costs_(costs),
        makers_(draft.makers()),
        signatures_(draft.tasks.size()),
        facts_(draft.plan.buffers.size()) {}

  std::vector<bool> wide_in_forward_pass() {
    DisjointSets sets;
    for (int index = 0, end = static_cast<int>(draft_.backward_start()); index < end; ++index) {
      sets.add();
      admit(index, 0, sets);
    }
    std::vector<bool> wide;
    for (BufferId id = 0; id < std::ssize(facts_); ++id) wide.push_back(is_wide(id));
    return wide;
  }

  int run(int chunks, int64_t least_rows) {
    std::vector<Stretch> stretches = find_stretches();
    int64_t most_rows = 0;
    for (const Stretch& stretch : stretches) most_rows = std::max(most_rows, stretch.rows);
    chunks_ = draft_.plan.micro_batches > 1
                  ? draft_.plan.micro_batches
                  : static_cast<int>(std::min<uint64_t>(chunks, std::bit_floor<uint64_t>(most_rows / least_rows)));
    // The stretch with the most rows sets the count. One whose chunks would then be too small stays whole.
    const int64_t wanted_rows = std::max<int64_t>(least_rows * std::min(chunks, chunks_), chunks_);
    std::erase_if(stretches, [&](const Stretch& stretch) { return stretch.rows < wanted_rows; });
    if (chunks_ < 2 || stretches.empty()) return 1;

    std::vector<Draft::Task> tasks;
    int next = 0;
    for (const Stretch& stretch : stretches) {
      for (; next <= stretch.members.back(); ++next) {
        if (!stretch.has(next) && !stretch.later.contains(next)) tasks.push_back(std::move(draft_.tasks[next]));
      }
      add_loop(stretch, tasks);
      for (const int index : stretch.later) tasks.push_back(std::move(draft_.tasks[index]));
    }
    std::move(draft_.tasks.begin() + next, draft_.tasks.end(), std::back_inserter(tasks));
    draft_.tasks = std::move(tasks);
    return chunks_;
  }

 private:
  struct Facts {
    int64_t narrow_elements = 0;  // For a wide value: those of its stretch's input.
    Sbp state;
    std::vector<int> readers;
  };
  struct Stretch {
    std::vector<int> members;
    std::set<int> later;  // The tasks among them that need its results.
    std::set<BufferId> leaving;
    int64_t rows = INT64_MAX;  // On a rank.
    int64_t gain = 0;          // In bytes.

    bool has(int task) const { return std::ranges::binary_search(members, task); }
  };

  const Buffer& buffer(BufferId id) const { return draft_.plan.buffers[id]; }
  bool is_wide(BufferId id) const { return id != kNoValue && facts_[id].narrow_elements > 0; }

  // The elements of the activation that the task widens, or 0.
  int64_t widened_elements(const Op& op) const {
    if (definition_of(op).work != Work::kMatmul) return 0;
    int64_t elements = 0;
    bool has_weight = false;
    for (const BufferId id : op.inputs) {
      if (id == kNoValue) continue;
      const bool is_weight = analysis_.provenance[draft_.values[id]].weight;
      has_weight = has_weight || is_weight;
      if (!is_weight) elements = std::max(elements, buffer(id).type.elements());
    }
    return has_weight && buffer(op.outputs.at(0)).type.elements() >= kLeastWidening * elements ? elements : 0;
  }

  // Along the loop with the most rows that indexes no weight, and that divides the wide operands as they are divided.
  std::optional<Signature> divide(const Compute& compute, const std::vector<bool>& is_inside) const {
    const auto made = std::ranges::find_if(compute.op.outputs, [](BufferId id) { return id != kNoValue; });
    if (made == compute.op.outputs.end()) return std::nullopt;
    const int op = analysis_.provenance[draft_.values[*made]].maker;
    std::optional<Signature> best;
    for (Signature& each : signatures_of(analysis_.graph(), analysis_.refined, op, 1)) {
      if (!each.splits() || analysis_.classes.kind(op, each.loop) == FactorKind::kWeight) continue;
      bool fits =
          std::ranges::all_of(compute.loops.layout, [&](const Sbp& axis) { return compatible(axis, each.loop); });
      for (size_t i = 0; i < is_inside.size(); ++i)
        fits = fits &&
               (is_inside[i] ? each.inputs[i] == facts_[compute.op.inputs[i]].state : !each.inputs[i].is_partial());
      if (fits && (!best || each.loop.extent > best->loop.extent)) best = std::move(each);
    }
    return best;
  }

  void admit(int index, int first_of_pass, DisjointSets& sets) {
    const Draft::Task& task = draft_.tasks[index];
    if (task.compute() == nullptr || repeats(task.phase)) return;
    const Op& op = task.compute()->op;
    auto narrow_side = [&](BufferId id) {
      const bool is_near = is_wide(id) && makers_[id] >= first_of_pass && draft_.tasks[makers_[id]].phase == task.phase;
      return is_near ? facts_[id].narrow_elements : 0;
    };
    const int64_t widened = widened_elements(op);
    int64_t narrow = widened;
    for (const BufferId id : op.inputs) narrow = std::max(narrow, narrow_side(id));
    // What is wide only beside something still narrower belongs to another stretch.
    std::vector<bool> is_inside;
    for (const BufferId id : op.inputs) is_inside.push_back(narrow_side(id) == narrow);
    if (narrow == 0 || !(signatures_[index] = divide(*task.compute(), is_inside))) return;
    for (size_t i = 0; i < op.inputs.size(); ++i) {
      if (is_inside[i]) sets.unite(index, makers_[op.inputs[i]]);
    }
    for (size_t i = 0; i < op.outputs.size(); ++i) {
      if (op.outputs[i] == kNoValue) continue;
      Facts& own = facts_[op.outputs[i]];
      own.state = signatures_[index]->outputs[i];
      if (own.state.is_split() && buffer(op.outputs[i]).type.elements() > narrow) own.narrow_elements = narrow;
    }
  }

  // In order, and none among another's tasks.
  std::vector<Stretch> find_stretches() {
    const auto backward = static_cast<int>(draft_.backward_start());
    DisjointSets sets;
    for (int index = 0; index < std::ssize(draft_.tasks); ++index) {
      sets.add();
      admit(index, index < backward ? 0 : backward, sets);
      for (const BufferId id : draft_.tasks[index].reads()) {
        if (id != kNoValue) facts_[id].readers.push_back(index);
      }
    }
    for (const Binding& output : draft_.plan.outputs) facts_[output.buffer].readers.push_back(-1);
    std::map<int, Stretch> by_set;
    for (int index = 0; index < std::ssize(draft_.tasks); ++index) {
      if (signatures_[index]) by_set[sets.find(index)].members.push_back(index);
    }
    std::vector<Stretch> found;
    for (auto& [set, stretch] : by_set) {
      if (saves_memory(stretch) && can_stand_together(stretch)) found.push_back(std::move(stretch));
    }
    std::ranges::stable_sort(found, std::greater(), &Stretch::gain);
    const int64_t least_gain = found.empty() ? 0 : found[0].gain / kLeastShare;
    std::map<int, Stretch> by_last;
    for (Stretch& stretch : found) {
      const auto next = by_last.lower_bound(stretch.members.front());
      const bool is_apart = next == by_last.end() || next->second.members.front() > stretch.members.back();
      if (is_apart && stretch.gain >= least_gain) {
        const int last = stretch.members.back();
        by_last[last] = std::move(stretch);
      }
    }
    found.clear();
    for (auto& entry : by_last) found.push_back(std::move(entry.second));
    return found;
  }

  bool saves_memory(Stretch& stretch) const {
    for (const int index : stretch.members) {
      const Draft::Task& task = draft_.tasks[index];
      const Sbp& loop = signatures_[index]->loop;
      const Buffer& loops = task.compute()->loops;
      stretch.rows =
          std::min(stretch.rows, loop.extent * loops.largest_shape(1)[loop.dim] / loops.type.shape[loop.dim]);
      for (const BufferId id : task.writes()) {
        if (id == kNoValue) continue;
        const bool stays = std::ranges::all_of(facts_[id].readers, [&](int reader) { return stretch.has(reader); });
        // Only wide values were matched with their readers.
        if (!is_wide(id) && std::ranges::any_of(facts_[id].readers, [&](int reader) { return stretch.has(reader); }))
          return false;
        if (!stays) stretch.leaving.insert(id);
        if (is_wide(id) && !task.is_view()) stretch.gain += buffer(id).type.bytes();
        if (!stays && facts_[id].state.is_split()) stretch.gain -= (is_wide(id) ? 2 : 1) * buffer(id).type.bytes();
      }
    }
    return stretch.gain > 0 && !stretch.leaving.empty();
  }

  bool can_stand_together(Stretch& stretch) const {
    for (int index = stretch.members.front(); index <= stretch.members.back(); ++index) {
      for (const BufferId id : draft_.tasks[index].reads()) {
        if (id == kNoValue ||
            !(stretch.later.contains(makers_[id]) || (stretch.has(makers_[id]) && !stretch.has(index))))
          continue;
        if (stretch.has(index)) return false;
        stretch.later.insert(index);
      }
    }
    return true;
  }

  BufferId add_chunk_of(BufferId whole, const Sbp& state) {
    const BufferId chunk = draft_.add_twin(whole);
    draft_.plan.buffers[chunk].micro_batch = state;
    return chunk;
  }

  Draft::Task cross(BufferId from, BufferId to, const Draft::Task& beside) const {
    const bool enters = buffer(to).micro_batch.has_value();
    const Buffer& chunk = buffer(enters ? to : from);
    const Op& model = beside.compute()->op;
    Compute compute{{enters ? ops::EnterMicroBatch::kName : ops::LeaveMicroBatch::kName,
                     {TensorArg{}},
                     {from},
                     {to},
                     -1,
                     model.origin,
                     model.module,
                     model.backward},
                    {.mesh = chunk.mesh}};
    if (!enters) compute.op.args.emplace_back(chunk.micro_batch->reduction == Reduction::kSum);
    compute.seconds = costs_.memory_seconds(2 * static_cast<double>(chunk.largest_bytes(chunks_)));
    return {std::move(compute), beside.phase};
  }

  // All that leaves the loop does so at its end. So whatever later passes put among its tasks needs none of them.
  void add_loop(const Stretch& stretch, std::vector<Draft::Task>& tasks) {
    std::map<std::pair<BufferId, Sbp>, BufferId> chunks;
    std::vector<Draft::Task> leaving;
    for (const int index : stretch.members) {
      Draft::Task task = std::move(draft_.tasks[index]);
      Compute& compute = *task.compute();
      const Signature& signature = *signatures_[index];
      compute.loops.micro_batch = signature.loop;
      double whole_bytes = 0;  // Each chunk touches them again.
      for (size_t i = 0; i < compute.op.inputs.size(); ++i) {
        BufferId& id = compute.op.inputs[i];
        if (id == kNoValue) continue;
        if (!signature.inputs[i].is_split()) {
          whole_bytes += static_cast<double>(buffer(id).largest_bytes(1));
          continue;
        }
        const auto [entry, added] = chunks.try_emplace({id, signature.inputs[i]});
        if (added) tasks.push_back(cross(id, entry->second = add_chunk_of(id, signature.inputs[i]), task));
        id = entry->second;
      }
      for (size_t i = 0; i < compute.op.outputs.size(); ++i) {
        const BufferId whole = compute.op.outputs[i];
        if (whole == kNoValue) continue;
        compute.op.outputs[i] = chunks[{whole, signature.outputs[i]}] = add_chunk_of(whole, signature.outputs[i]);
        if (stretch.leaving.contains(whole)) leaving.push_back(cross(compute.op.outputs[i], whole, task));
        if (signature.outputs[i].is_partial()) whole_bytes += static_cast<double>(buffer(whole).largest_bytes(1));
      }
      if (!compute.view) {
        compute.seconds = compute.seconds / chunks_ + 1 / costs_.hardware().per_second.ops +
                          (1 - 1.0 / chunks_) * costs_.memory_seconds(whole_bytes);
      }
      tasks.push_back(std::move(task));
    }
    std::ranges::move(leaving, std::back_inserter(tasks));
  }

  Draft& draft_;
  const StepAnalysis& analysis_;
  const CostModel& costs_;
  std::vector<int> makers_;
  std::vector<std::optional<Signature>> signatures_;  // By task, on the axis of time.
  std::vector<Facts> facts_;                          // By buffer.
  int chunks_ = 1;
};

}  // namespace

std::vector<bool> find_wide_values(Draft& draft, const Decisions& decisions, const CostModel& costs) {
  return Chunker(draft, *decisions.analysis, costs).wide_in_forward_pass();
}

int chunk_stretches(Draft& draft, const Decisions& decisions, const CostModel& costs, bool any_size) {
  return Chunker(draft, *decisions.analysis, costs).run(decisions.memory.chunks, any_size ? 1 : kLeastRows);
}

}  // namespace meshwright
