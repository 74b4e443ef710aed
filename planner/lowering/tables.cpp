#include "planner/lowering/tables.h"

#include <numeric>
#include <set>

#include "ops/batched.h"
#include "ops/fused.h"
#include "ops/offloading.h"
#include "ops/routing.h"

namespace meshwright {
namespace {

// What tasks must have in common to be one.
struct Likeness {
  std::string name;
  Ints formula;
  DType dtype;
  size_t stage;
  int sole_rank;
  bool is_backward;
  bool each_micro_batch;

  auto operator<=>(const Likeness&) const = default;
};

// A batch's kernel takes a table of which a rank has one run of rows.
std::optional<Likeness> likeness_of(const Draft& draft, const Draft::Task& task) {
  if (task.compute() == nullptr) return std::nullopt;
  const Op& op = task.compute()->op;
  const std::vector<Buffer>& buffers = draft.plan.buffers;
  const bool is_formula = ops::is_fused_without_sums(op);
  auto is_scattered = [](const Sbp& state) { return state.is_split() && state.outer > 1; };
  if (!is_formula && (!ops::Batched::kind_of(buffers, op) || ops::routed_axis(buffers, op) ||
                      std::ranges::any_of(buffers[op.inputs[0]].layout, is_scattered)))
    return std::nullopt;
  if (ops::has_offloaded_operands(draft.plan, op) || std::ranges::count(op.outputs, kNoValue) > 0) return std::nullopt;
  const Buffer& result = buffers[op.outputs[0]];
  return {{op.name.text(), is_formula ? ops::Fused{{op}}.code() : Ints(), result.type.dtype,
           draft.stage_of(op.outputs[0]), ops::sole_rank(buffers, op), op.backward, result.micro_batch.has_value()}};
}

// Those that it takes, adds or computes.
int64_t bytes_of_rows(const Plan& plan, const Op& op) {
  const bool adds = ops::Batched::kind_of(plan.buffers, op) == ops::Batched::Kind::kAdd;
  return plan.buffers[adds ? op.inputs.back() : op.outputs[0]].largest_bytes(plan.micro_batches);
}

// By task: the earlier ones that make what it reads, or that read what it may overwrite.
std::vector<std::vector<int>> forerunners(const Draft& draft) {
  const std::vector<int> makers = draft.makers();
  const std::vector<BufferId> owners = draft.owners();
  std::vector<std::vector<int>> readers(owners.size());
  std::vector<std::vector<int>> found(draft.tasks.size());
  for (int index = 0; index < std::ssize(draft.tasks); ++index) {
    const Draft::Task& task = draft.tasks[index];
    const std::span<const BufferId> reads = task.reads();
    const Compute* compute = task.compute();
    for (size_t input = 0; input < reads.size(); ++input) {
      if (reads[input] == kNoValue) continue;
      if (makers[reads[input]] >= 0) found[index].push_back(makers[reads[input]]);
      // A formula may be the last to read a weight, which it then replaces.
      const BufferId owner = owners[reads[input]];
      const bool replaces = compute != nullptr && ops::is<ops::Fused>(compute->op) && makers[owner] < 0;
      if (replaces || (compute != nullptr && input == 0 && overwrites_first_input(compute->op)))
        std::ranges::copy(readers[owner], std::back_inserter(found[index]));
    }
    for (const BufferId id : reads) {
      if (id != kNoValue) readers[owners[id]].push_back(index);
    }
  }
  return found;
}

// Holds the tables' tasks back until another needs one of them, and then lets them go in batches.
class TableBatcher {
 public:
  TableBatcher(Draft& draft, const std::vector<bool>& serves_table, int64_t most_bytes)
      : draft_(draft), serves_table_(serves_table), most_bytes_(most_bytes) {}

  void run() {
    for (int index = 0; index < std::ssize(draft_.tasks); ++index) {
      const Draft::Task& task = draft_.tasks[index];
      if (!held_.empty() && draft_.tasks[held_.begin()->first].phase != task.phase) release();
      const bool follows = std::ranges::any_of(forerunners_[index], [&](int other) { return held_.contains(other); });
      const bool carries = task.is_view() || (task.boxing() != nullptr && !task.boxing()->joins_stages());
      const bool is_own =
          task.compute() != nullptr && !task.is_view() &&
          std::ranges::any_of(task.writes(), [&](BufferId id) { return id != kNoValue && serves_table_[id]; });
      if (is_own || (follows && carries)) {
        held_.emplace(index, likeness_of(draft_, task));
        passed_ = order_.size();
        continue;
      }
      if (follows) release();
      order_.push_back({index});
    }
    release();
    std::vector<Draft::Task> tasks;
    for (const std::vector<int>& batch : order_) tasks.push_back(join(batch));
    draft_.tasks = std::move(tasks);
  }

 private:
  // They go where the last of them stood. What can be in no batch goes as soon as it can, to let batches fill.
  void release() {
    std::map<int, size_t> waits;
    std::multimap<int, int> followers;
    std::set<int> alone;
    std::map<Likeness, std::set<int>> alike;
    auto make_ready = [&](int index) { (held_.at(index) ? alike[*held_.at(index)] : alone).insert(index); };
    for (const auto& [index, likeness] : held_) {
      for (const int other : forerunners_[index]) {
        if (!held_.contains(other)) continue;
        followers.emplace(other, index);
        ++waits[index];
      }
      if (!waits.contains(index)) make_ready(index);
    }
    std::vector<std::vector<int>> batches;
    while (!alone.empty() || !alike.empty()) {
      std::vector<int>& batch = batches.emplace_back();
      if (!alone.empty()) {
        batch.push_back(alone.extract(alone.begin()).value());
      } else {
        const auto first = std::ranges::min_element(alike, {}, [](const auto& each) { return *each.second.begin(); });
        std::set<int>& ready = first->second;
        for (int64_t bytes = 0; !ready.empty() && bytes < most_bytes_ && batch.size() < ops::Batched::kMostMembers;) {
          batch.push_back(ready.extract(ready.begin()).value());
          bytes += bytes_of_rows(draft_.plan, draft_.tasks[batch.back()].compute()->op);
        }
        if (ready.empty()) alike.erase(first);
      }
      for (const int index : batch) {
        for (auto [each, end] = followers.equal_range(index); each != end; ++each) {
          if (--waits.at(each->second) == 0) make_ready(each->second);
        }
      }
    }
    order_.insert(order_.begin() + static_cast<int64_t>(passed_), batches.begin(), batches.end());
    held_.clear();
  }

  Draft::Task join(const std::vector<int>& batch) {
    Draft::Task task = std::move(draft_.tasks[batch[0]]);
    if (batch.size() == 1) return task;
    Compute& joined = *task.compute();
    std::vector<Op> members = {joined.op};
    for (const int index : std::span(batch).subspan(1)) {
      members.push_back(draft_.tasks[index].compute()->op);
      joined.seconds += draft_.tasks[index].compute()->seconds;
    }
    if (ops::is<ops::Fused>(joined.op)) {
      for (const Op& member : std::span(members).subspan(1)) ops::Fused::join_members(joined.op, member);
    } else {
      joined = {.op = ops::Batched::of(members), .loops = {.mesh = joined.loops.mesh}, .seconds = joined.seconds};
    }
    return task;
  }

  Draft& draft_;
  const std::vector<bool>& serves_table_;
  int64_t most_bytes_;
  const std::vector<std::vector<int>> forerunners_ = forerunners(draft_);
  std::map<int, std::optional<Likeness>> held_;
  std::vector<std::vector<int>> order_;
  size_t passed_ = 0;  // So many of those stood before the last task that is held.
};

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

void batch_tables(Draft& draft, const std::vector<bool>& serves_table, int64_t most_bytes) {
  TableBatcher(draft, serves_table, most_bytes).run();
}

}  // namespace meshwright
