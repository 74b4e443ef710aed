#include "planner/lowering/recompute.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/disjoint_sets.h"
#include "planner/lowering/chunks.h"

namespace meshwright {
namespace {

// A value that would take more ops to make again is kept.
constexpr size_t kLongestRecipe = 64;
// A value with more readers, such as a mask, serves many layers and is kept for them all.
constexpr int kMostReaders = 6;
constexpr int kMostReadersOfAConstant = 2;

// A saved value that could be dropped.
struct Droppable {
  BufferId buffer = 0;
  double bytes = 0;
  bool pinned = false;
  bool in_chunks = false;  // It comes back a little at a time.
  double price = 0;
  std::vector<int> recipe;      // The tasks that make it from what is saved or kept.
  std::vector<BufferId> basis;  // The saved values among those.
};

class Recomputer {
 public:
  Recomputer(Draft& draft, const Decisions& decisions, Recompute pin, const CostModel& costs)
      : draft_(draft),
        decisions_(decisions),
        pin_(pin),
        costs_(costs),
        late_(draft.backward_start()),
        makers_(draft.makers()),
        owners_(draft.owners()),
        states_(draft.plan.buffers.size()),
        in_chunks_(decisions.memory.chunks > 1 ? find_wide_values(draft, decisions, costs)
                                               : std::vector<bool>(states_.size())) {}

  Shedding run() {
    classify();
    std::vector<std::vector<Droppable>> by_stage(draft_.plan.stages.size());
    for (size_t task = 0; task < late_; ++task) {
      for (const BufferId buffer : draft_.tasks[task].writes()) {
        if (buffer == kNoValue || states_[buffer] != State::kSaved) continue;
        if (std::optional<Droppable> found = appraise(buffer))
          by_stage[draft_.stage_of(buffer)].push_back(std::move(*found));
      }
    }
    for (size_t stage = 0; stage < by_stage.size(); ++stage) {
      result_.exhausted.push_back(!drop(by_stage[stage], decisions_.memory.shed_bytes(stage)));
    }
    if (std::ranges::count(states_, State::kDropped) > 0) replay();
    return std::move(result_);
  }

 private:
  // Of a buffer that owns its memory. What is kept is never made again.
  enum class State : uint8_t { kKept, kTemporary, kSaved, kDropped };

  // Conversions and views compute nothing, so no pin forbids them.
  Recompute pin_on(const Draft::Task& task) const {
    if (task.compute() == nullptr || task.is_view()) return pin_ == Recompute::kNever ? Recompute::kAuto : pin_;
    return recompute_pin_of(task.compute()->op, decisions_.analysis->graph().modules, pin_);
  }

  void classify() {
    std::vector<int> readers(states_.size());
    std::vector<bool> read_late(states_.size());
    std::vector<bool> kept(states_.size());
    for (const Binding& output : draft_.plan.outputs) kept[owners_[output.buffer]] = true;
    for (size_t index = 0; index < draft_.tasks.size(); ++index) {
      const Draft::Task& task = draft_.tasks[index];
      for (const BufferId buffer : task.reads()) {
        if (buffer == kNoValue) continue;
        if (index < late_ && !task.is_view()) ++readers[owners_[buffer]];
        if (index >= late_) read_late[owners_[buffer]] = true;
        // It would be made again in each micro-batch.
        if (repeats(task.phase) && !draft_.plan.buffers[owners_[buffer]].micro_batch) kept[owners_[buffer]] = true;
      }
    }
    for (size_t index = 0; index < late_; ++index) {
      const Draft::Task& task = draft_.tasks[index];
      const bool is_send = task.boxing() != nullptr && task.boxing()->joins_stages();
      if (task.is_view() || is_send || pin_on(task) == Recompute::kNever) continue;
      for (const BufferId buffer : task.writes()) {
        const bool accumulates = repeats(task.phase) && buffer != kNoValue && !draft_.plan.buffers[buffer].micro_batch;
        if (buffer == kNoValue || kept[buffer] || accumulates) continue;
        const ValueId value = draft_.values[buffer];
        const Provenance& origin = decisions_.analysis->provenance[value];
        const bool initialises_weight = origin.weight && origin.root == value && task.compute() != nullptr;
        if (initialises_weight || readers[buffer] > (origin.from_weight ? kMostReaders : kMostReadersOfAConstant))
          continue;
        states_[buffer] = read_late[buffer] ? State::kSaved : State::kTemporary;
      }
    }
  }

  double seconds_of(const Draft::Task& task) const {
    if (task.compute() != nullptr) return task.compute()->seconds;
    const Buffer& from = draft_.plan.buffers[task.reads()[0]];
    const Buffer& to = draft_.plan.buffers[task.writes()[0]];
    return costs_.boxing(from.type, from.micro_batch, task.boxing()->kind, task.boxing()->axis, from.layout, to.layout)
        .seconds();
  }

  std::optional<Droppable> appraise(BufferId buffer) const {
    Droppable found{buffer, static_cast<double>(draft_.plan.buffers[buffer].largest_bytes(draft_.plan.micro_batches))};
    found.in_chunks = in_chunks_[buffer];
    found.pinned = found.in_chunks || pin_on(draft_.tasks[makers_[buffer]]) == Recompute::kAlways;
    found.recipe = {makers_[buffer]};
    for (size_t next = 0; next < found.recipe.size(); ++next) {
      if (next == kLongestRecipe || found.bytes == 0) return std::nullopt;
      const Draft::Task& task = draft_.tasks[found.recipe[next]];
      found.price += seconds_of(task) / found.bytes;
      for (const BufferId read : task.reads()) {
        const BufferId owner = read == kNoValue ? kNoValue : owners_[read];
        if (owner == kNoValue || states_[owner] == State::kKept) continue;
        if (states_[owner] == State::kSaved) {
          found.basis.push_back(owner);
        } else if (std::ranges::count(found.recipe, makers_[owner]) == 0) {
          found.recipe.push_back(makers_[owner]);
        }
      }
    }
    return found;
  }

  // Values whose recipes lead through each other come back together, as a stretch. The peak is least if a stretch holds
  // about the square root of all of them, counted in values of the usual size.
  static double largest_stretch(const std::vector<Droppable>& values) {
    std::vector<double> sizes;
    for (const Droppable& value : values) sizes.push_back(value.in_chunks ? 0 : value.bytes);
    std::ranges::sort(sizes);
    std::vector<double> sums;
    std::partial_sum(sizes.begin(), sizes.end(), std::back_inserter(sums));
    return std::sqrt(sums.back() * sizes[std::ranges::lower_bound(sums, sums.back() / 2) - sums.begin()]);
  }

  // Says whether it could shed that much.
  bool drop(std::vector<Droppable>& values, int64_t wanted_bytes) {
    if (values.empty()) return wanted_bytes == 0;
    const double most = std::max(largest_stretch(values), 1.0);
    // What is made last is needed first, so that dropping it gains little.
    double later = 0;
    for (auto value = values.rbegin(); value != values.rend(); later += (value++)->bytes) {
      value->price *= most / std::clamp(later, most / 1000, most);
    }
    std::ranges::stable_sort(values, {}, [](const Droppable& value) { return std::pair(!value.pinned, value.price); });

    DisjointSets stretches;
    for (size_t task = 0; task < late_; ++task) stretches.add();
    std::vector<double> loads(late_);
    std::multimap<BufferId, int> dependents;
    double dropped = 0;
    double largest = 0;
    auto has_enough = [&] { return dropped - largest >= static_cast<double>(wanted_bytes); };
    for (const Droppable& value : values) {
      if (!value.pinned && has_enough()) break;
      std::vector<int> joined = value.recipe;
      for (const BufferId saved : value.basis) {
        if (states_[saved] == State::kDropped) joined.push_back(makers_[saved]);
      }
      for (auto [each, end] = dependents.equal_range(value.buffer); each != end; ++each) joined.push_back(each->second);
      for (int& task : joined) task = stretches.find(task);
      std::ranges::sort(joined);
      joined.erase(std::unique(joined.begin(), joined.end()), joined.end());
      double load = value.in_chunks ? 0 : value.bytes;
      for (const int stretch : joined) load += loads[stretch];
      if (load > most && load > value.bytes && !value.in_chunks) continue;

      for (const int stretch : joined) stretches.unite(stretch, joined[0]);
      loads[stretches.find(joined[0])] = load;
      for (const BufferId saved : value.basis) dependents.emplace(saved, joined[0]);
      states_[value.buffer] = State::kDropped;
      dropped += value.bytes;
      largest = std::max(largest, load);
    }
    return has_enough();
  }

  // The buffer itself, or a second one with its contents, made now if it has not been.
  BufferId again(BufferId buffer, Phase phase) {
    if (buffer == kNoValue || makers_[buffer] < 0 || makers_[buffer] >= static_cast<int>(late_)) return buffer;
    const State state = states_[owners_[buffer]];
    if (state == State::kKept || state == State::kSaved) return buffer;
    if (twins_[buffer] != kNoValue) return twins_[buffer];
    Draft::Task task = draft_.tasks[makers_[buffer]];
    for (BufferId& read : task.reads()) read = again(read, phase);
    for (BufferId& write : task.writes()) {
      if (write != kNoValue) write = twins_[write] = draft_.add_twin(write);
    }
    task.phase = phase;
    task.just_in_time = true;
    if (task.compute() != nullptr) task.compute()->op.backward = true;
    if (task.compute() != nullptr && !task.is_view()) ++result_.ops;
    backward_.push_back(std::move(task));
    return twins_[buffer];
  }

  void replay() {
    twins_.assign(states_.size(), kNoValue);
    for (size_t index = late_; index < draft_.tasks.size(); ++index) {
      Draft::Task& task = draft_.tasks[index];
      for (BufferId& read : task.reads()) read = again(read, task.phase);
      backward_.push_back(std::move(task));
    }
    draft_.tasks.resize(late_);
    std::ranges::move(backward_, std::back_inserter(draft_.tasks));
    draft_.remove_dead_tasks();
  }

  Draft& draft_;
  const Decisions& decisions_;
  Recompute pin_;
  const CostModel& costs_;
  size_t late_;
  // By buffer.
  std::vector<int> makers_;
  std::vector<BufferId> owners_;
  std::vector<State> states_;
  std::vector<bool> in_chunks_;
  std::vector<BufferId> twins_;
  std::vector<Draft::Task> backward_;
  Shedding result_;
};

}  // namespace

Recompute recompute_pin_of(const Op& op, const std::vector<Module>& modules, Recompute job_pin) {
  const Recompute own = op.module < 0 ? Recompute::kAuto : modules[op.module].recompute;
  return own == Recompute::kAuto ? job_pin : own;
}

Shedding recompute(Draft& draft, const Decisions& decisions, Recompute pin, const CostModel& costs) {
  auto is_pinned = [](const Module& module) { return module.recompute == Recompute::kAlways; };
  const bool asked = !decisions.memory.shed.empty() || decisions.memory.chunks > 1 || pin == Recompute::kAlways ||
                     std::ranges::any_of(decisions.analysis->graph().modules, is_pinned);
  if (!asked) return {0, std::vector<bool>(draft.plan.stages.size())};
  return Recomputer(draft, decisions, pin, costs).run();
}

}  // namespace meshwright
