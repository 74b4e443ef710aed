#include "planner/lowering/absences.h"

#include <algorithm>
#include <numeric>
#include <queue>

namespace meshwright {
namespace {

// A value stays on the device between two uses unless so many kernels lie between them.
constexpr int kLeastAbsence = 8;
// Beginning a copy takes as long as copying so much.
constexpr double kBytesOfLatency = 64 << 10;

}  // namespace

Absences::Absences(const Draft& draft, const std::vector<int>& successors)
    : draft_(draft), makers_(draft.makers()), owners_(draft.owners()), values_(owners_.size()) {
  const Plan& plan = draft.plan;
  const auto end = static_cast<int>(draft.tasks.size());
  const auto epilogue = std::ranges::find(draft.tasks, Phase::kEpilogue, &Draft::Task::phase) - draft.tasks.begin();
  for (size_t id = 0; id < makers_.size(); ++id) {
    const bool accumulates =
        makers_[id] >= 0 && repeats(draft.tasks[makers_[id]].phase) && !plan.buffers[id].micro_batch;
    if (accumulates) settled_[id] = static_cast<int>(epilogue) - 1;
  }
  note_uses();
  std::vector<bool> is_held(owners_.size());
  for (const Binding& output : plan.outputs) {
    is_held[owners_[output.buffer]] = true;
    int& needed_until = values_[owners_[output.buffer]].needed_until;
    needed_until = std::max(needed_until, settled_at(output.buffer));
  }
  for (const Binding& input : plan.inputs) is_held[input.buffer] = true;
  for (BufferId id = 0; id < std::ssize(values_); ++id) {
    Value& value = values_[id];
    value.life.end =
        is_held[id] ? end + 1 : std::max(value.uses.empty() ? 0 : value.uses.back(), value.needed_until) + 1;
  }
  // A successor takes its input's memory over.
  for (size_t index = 0; index < successors.size(); ++index) {
    const BufferId old = plan.inputs[index].buffer;
    const BufferId next = successors[index] < 0 ? old : owners_[plan.outputs[successors[index]].buffer];
    if (makers_[next] < 0 || plan.inputs[index].kept || values_[next].partner != kNoValue ||
        draft.stage_of(old) != draft.stage_of(next))
      continue;
    values_[old].partner = next;
    values_[next].partner = old;
    values_[old].life.end = values_[next].life.begin;
  }
  for (const Binding& input : plan.inputs) find_absences(input.buffer, true, true);
  for (BufferId id = 0; id < std::ssize(values_); ++id) {
    if (owners_[id] == id && makers_[id] >= 0) find_absences(id, false, is_held[id]);
  }
}

void Absences::note_uses() {
  for (int index = 0, kernels = 0; index < std::ssize(draft_.tasks); ++index) {
    const Draft::Task& task = draft_.tasks[index];
    auto is_chunk = [&](BufferId id) { return id != kNoValue && draft_.plan.buffers[id].micro_batch; };
    const bool in_loop = !repeats(task.phase) && std::ranges::any_of(task.writes(), is_chunk);
    clock_.push_back(kernels += task.is_view() || in_loop ? 0 : 1);
    if (task.is_view()) continue;
    int begins = index;
    for (const BufferId id : task.reads()) {
      if (id == kNoValue) continue;
      Value& value = values_[owners_[id]];
      if (begins_early(task) && makers_[owners_[id]] >= 0) {
        value.needed_until = std::max(value.needed_until, begins = settled_at(id));
      } else {
        value.uses.push_back(index);
      }
    }
    for (const BufferId id : task.writes()) {
      if (id != kNoValue) values_[id].life.begin = begins;
    }
  }
}

void Absences::find_absences(BufferId owner, bool is_input, bool outlives_uses) {
  Value& value = values_[owner];
  const Buffer& buffer = draft_.plan.buffers[owner];
  const int micro_batches = draft_.plan.micro_batches;
  if (buffer.micro_batch && !repeats(draft_.tasks[makers_[owner]].phase)) return;
  value.bytes = buffer.mean_bytes(micro_batches);
  value.copies = is_input ? 0 : 1;
  int last = is_input ? -1 : std::max(settled_at(owner), value.needed_until);
  for (const int use : value.uses) {
    if (use <= last) continue;
    const Phase phase = draft_.tasks[use].phase;
    const Phase before = last < 0 ? phase : draft_.tasks[last].phase;
    const bool crosses = phase != before && (repeats(phase) || (repeats(before) && makers_[owner] < 0));
    if (last < 0 || crosses || clock_[use] - clock_[last] > kLeastAbsence) {
      value.absences.push_back({last + 1, use});
      value.returns.push_back(use);
      value.copies += repeats(phase) && !buffer.micro_batch ? micro_batches : 1;
    }
    last = use;
  }
  if (outlives_uses) value.absences.push_back({last + 1, std::max(value.life.end, last + 1)});
  // A stage that is ahead holds what it has saved for several micro-batches.
  const auto stages_ahead = static_cast<int>(draft_.plan.stages.size() - draft_.stage_of(owner));
  if (buffer.micro_batch && draft_.tasks[last].phase != draft_.tasks[makers_[owner]].phase)
    value.bytes *= std::min(stages_ahead, micro_batches);
}

std::vector<int64_t> Absences::changes_in(size_t stage) const {
  std::vector<int64_t> changes(draft_.tasks.size() + 2);
  for (BufferId id = 0; id < std::ssize(values_); ++id) {
    const Value& value = values_[id];
    if (value.bytes == 0 || draft_.stage_of(id) != stage) continue;
    changes[value.life.begin] += value.bytes;
    changes[std::max(value.life.end, value.life.begin)] -= value.bytes;
    for (const auto [begin, end] : value.chosen ? value.absences : std::vector<Span>()) {
      changes[begin] -= value.bytes;
      changes[end] += value.bytes;
    }
  }
  return changes;
}

int64_t Absences::peak_bytes(size_t stage) const {
  std::vector<int64_t> held = changes_in(stage);
  std::partial_sum(held.begin(), held.end(), held.begin());
  return std::ranges::max(held);
}

void Absences::remove(BufferId owner) {
  values_[owner].bytes = 0;
  choose(owner);
}

void Absences::choose(BufferId owner) {
  values_[owner].chosen = true;
  if (values_[owner].partner != kNoValue) values_[values_[owner].partner].chosen = true;
}

// Goes through the tasks in order. Where too much is held, it takes the cheapest value that could be absent there.
bool Absences::lower_to(size_t stage, int64_t bytes) {
  struct Offer {
    double price;
    int end;
    BufferId owner;

    bool operator<(const Offer& other) const {
      return std::tie(other.price, end, owner) < std::tie(price, other.end, other.owner);
    }
  };
  std::vector<int64_t> changes = changes_in(stage);
  std::vector<std::vector<Offer>> from(changes.size());
  for (BufferId id = 0; id < std::ssize(values_); ++id) {
    const Value& value = values_[id];
    if (value.bytes == 0 || draft_.stage_of(id) != stage) continue;
    const double copies = value.copies + (value.partner == kNoValue ? 0 : values_[value.partner].copies);
    // What outlives the run gains its room throughout.
    const double price =
        copies * (1 + kBytesOfLatency / static_cast<double>(value.bytes)) / (value.partner == kNoValue ? 1 : 2);
    for (const auto [begin, end] : value.absences) from[begin].push_back({price, end, id});
  }
  bool reached = true;
  std::priority_queue<Offer> offers;
  int64_t held = 0;
  for (int now = 0; now < std::ssize(changes); ++now) {
    held += changes[now];
    for (const Offer& offer : from[now]) offers.push(offer);
    for (; held > bytes && !offers.empty(); offers.pop()) {
      const auto [price, until, owner] = offers.top();
      if (until <= now || values_[owner].chosen) continue;
      choose(owner);
      for (const BufferId id : {owner, values_[owner].partner}) {
        for (const auto [begin, end] : id == kNoValue ? std::vector<Span>() : values_[id].absences) {
          if (end <= now) continue;
          (begin <= now ? held : changes[begin]) -= values_[id].bytes;
          changes[end] += values_[id].bytes;
        }
      }
    }
    reached = reached && held <= bytes;
  }
  return reached;
}

int Absences::returns_by(BufferId owner, int task) const {
  const std::vector<int>& returns = values_[owner].returns;
  return static_cast<int>(std::ranges::upper_bound(returns, task) - returns.begin());
}

}  // namespace meshwright
