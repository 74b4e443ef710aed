#include "planner/lowering/schedule.h"

#include <algorithm>
#include <deque>
#include <map>
#include "ops/fused.h"
#include "ops/micro_batches.h"

namespace meshwright {
namespace {

// Of a stage's reductions, and of the weights that it gathers just in time, about this part is under way at once.
// More would only hold memory.
constexpr int64_t kWindows = 8;
// Nor are more than so many of the largest gathers or accumulations, however deep the model is.
constexpr int64_t kLargestAhead = 3;

class Scheduler {
 public:
  Scheduler(Draft draft, int64_t bucket_bytes, int64_t tier_window)
      : plan_(std::move(draft.plan)),
        tasks_(std::move(draft.tasks)),
        bucket_bytes_(bucket_bytes),
        tier_window_(tier_window),
        stages_(plan_.stages.size()),
        buffers_(plan_.buffers.size()),
        added_(tasks_.size()) {}

  Plan run(Schedule order) && {
    for (size_t task = 0; task < tasks_.size(); ++task) {
      if (const Boxing* boxing = queued(task)) note(task, *boxing);
      if (queued(task) == nullptr) note_local(task);
      laps_ = std::max(laps_, lap_of(tasks_[task].phase) + 1);
    }
    for (const Binding& input : plan_.inputs) ready(input.buffer);
    size_t next = 0;
    for (size_t phase = 0; phase < kPhases; ++phase) {
      phase_ = static_cast<Phase>(phase);
      const size_t first = next;
      for (; next < tasks_.size() && tasks_[next].phase == phase_; ++next) {
        if (queued(next) != nullptr || added_[next]) continue;
        accumulates_reduced(next) ? put_off(next) : add_local(next);
      }
      for (size_t task = first; task < next; ++task) {
        if (queued(task) == nullptr && !added_[task]) add_local(task);
      }
      for (StageState& stage : stages_) stage.accumulations.forget_waiting();
      for (size_t task = first; task < next; ++task) {
        if (queued(task) != nullptr) force(task);
      }
      while (!open_.empty()) start(open_.begin()->first);
      for (const StageState& stage : stages_) limit_offloading(stage, 0);
    }
    for (size_t id = 0; id < begun_.size(); ++id) await(static_cast<int>(id));
    while (!sending_.empty()) finish_sending(sending_.begin()->first);
    for (size_t stage = 0; stage < stages_.size(); ++stage) assemble(stage, order);
    return std::move(plan_);
  }

 private:
  struct Key {
    BoxingKind kind;
    int axis;
    int lane;
    size_t from_stage;
    size_t to_stage;
    bool per_micro_batch;

    auto operator<=>(const Key&) const = default;
  };
  struct Bucket {
    std::vector<Conversion> conversions;
    int64_t bytes = 0;
  };
  struct Begun {
    Key key;
    Bucket bucket;
    bool awaited = false;
  };
  struct Entry {
    Instruction instruction;  // A Wait still names its Boxing by id.
    int id = -1;
  };
  // Tasks of one kind, of which only some should be under way at once.
  struct Window {
    std::deque<size_t> waiting;
    int64_t all_bytes = 0;
    int64_t largest_bytes = 0;
    int64_t open_bytes = 0;

    void count(int64_t bytes) {
      all_bytes += bytes;
      largest_bytes = std::max(largest_bytes, bytes);
    }
    int64_t size() const { return std::min(all_bytes / (2 * kWindows), kLargestAhead * largest_bytes); }
    void forget_waiting() {
      waiting.clear();
      open_bytes = 0;
    }
  };
  struct StageState {
    std::array<std::vector<Entry>, kPhases> receives;
    std::array<std::vector<Entry>, kPhases> bodies;
    std::array<std::deque<int>, Boxing::kFirstSendLane> lanes;  // What has begun and is not yet awaited.
    int64_t reduced_bytes = 0;
    // What is just in time, by lane, so that no weight waits behind an activation.
    std::array<Window, Boxing::kFirstSendLane> gathers;
    Window accumulations;
  };
  struct BufferState {
    enum class Is : uint8_t { kAbsent, kBucketed, kInFlight, kReady };
    Is is = Is::kAbsent;
    std::optional<size_t> maker;        // If that is a queued task.
    std::optional<size_t> early_maker;  // If that is a local task that may run before its turn, such as a cast.
    std::optional<size_t> late_maker;   // If that is a local task that has been put off.
    std::vector<size_t> takers;         // The queued tasks that read it.
    int begun = -1;
    bool prefetched = false;
  };
  using Is = BufferState::Is;

  const Boxing* queued(size_t task) const {
    const auto* boxing = std::get_if<Boxing>(&tasks_[task].action);
    return boxing != nullptr && communicates(boxing->kind) ? boxing : nullptr;
  }
  Conversion ends(size_t task) const { return queued(task)->conversions[0]; }
  size_t stage_of(BufferId buffer) const { return stage_at(plan_, plan_.buffers[buffer].mesh.first); }
  int64_t bytes_of(BufferId buffer) const { return plan_.buffers[buffer].type.bytes(); }
  int64_t own_bytes_of(BufferId buffer) const { return plan_.buffers[buffer].largest_bytes(plan_.micro_batches); }
  Window& gathers_of(size_t task) { return stages_[stage_of(ends(task).from)].gathers.at(queued(task)->lane); }
  Key key_of(size_t task) const {
    const Boxing& boxing = *queued(task);
    const auto [from, to] = ends(task);
    return {boxing.kind,    boxing.axis,  boxing.lane,
            stage_of(from), stage_of(to), plan_.buffers[to].micro_batch.has_value()};
  }
  bool carries_weight(size_t task) const { return queued(task)->lane == Boxing::kWeightLane; }
  static bool reduces(BoxingKind kind) { return kind == BoxingKind::kReduceScatter || kind == BoxingKind::kAllReduce; }
  std::vector<Entry>& body(size_t stage) { return stages_[stage].bodies.at(static_cast<size_t>(phase_)); }

  void note(size_t task, const Boxing& boxing) {
    const auto [from, to] = ends(task);
    buffers_[to].maker = task;
    StageState& stage = stages_[stage_of(from)];
    if (tasks_[task].just_in_time) {
      gathers_of(task).waiting.push_back(task);
      gathers_of(task).count(own_bytes_of(to));
    } else {
      buffers_[from].takers.push_back(task);
    }
    if (reduces(boxing.kind) && boxing.lane == Boxing::kWeightLane) stage.reduced_bytes += bytes_of(from);
  }

  bool accumulates_reduced(size_t index) const {
    const Compute* compute = tasks_[index].compute();
    if (compute == nullptr || !ops::is<ops::LeaveMicroBatch>(compute->op)) return false;
    const std::optional<size_t> maker = buffers_[compute->op.inputs[0]].maker;
    return maker && reduces(queued(*maker)->kind) && carries_weight(*maker);
  }

  // The sum over the micro-batches would wait for a gradient's reduction, which can pass behind the next layer instead.
  void put_off(size_t task) {
    const BufferId term = tasks_[task].reads()[0];
    Window& window = stages_[stage_of(term)].accumulations;
    buffers_[tasks_[task].writes()[0]].late_maker = task;
    window.waiting.push_back(task);
    put_off_bytes_[task] = bytes_of(term);
    for (window.open_bytes += bytes_of(term); window.open_bytes > window.size(); window.waiting.pop_front()) {
      const size_t oldest = window.waiting.front();
      window.open_bytes -= put_off_bytes_.extract(oldest).mapped();
      if (!added_[oldest]) add_local(oldest);
    }
  }

  void note_local(size_t index) {
    const Draft::Task& task = tasks_[index];
    if (accumulates_reduced(index))
      return stages_[stage_of(task.reads()[0])].accumulations.count(bytes_of(task.reads()[0]));
    const Compute* compute = task.compute();
    const bool keeps_its_turn = compute != nullptr && (compute->op.in_place() || has(compute->op, Trait::kAccumulates));
    if (!keeps_its_turn && task.reads().size() == 1 && task.writes().size() == 1 && task.reads()[0] != kNoValue &&
        task.writes()[0] != kNoValue)
      buffers_[task.writes()[0]].early_maker = index;
  }

  // A weight is cast before it is gathered, so a gather can only begin ahead of its use if the cast does.
  bool make_early(BufferId buffer) {
    const BufferState& state = buffers_[buffer];
    if (state.is == Is::kReady) return !state.maker;
    if (!state.early_maker) return false;
    const size_t task = *state.early_maker;
    if (added_[task] || tasks_[task].phase != phase_ || !make_early(tasks_[task].reads()[0])) return false;
    add_local(task);
    return true;
  }

  void add_local(size_t index) {
    added_[index] = true;
    Draft::Task& task = tasks_[index];
    Instruction instruction;
    std::visit([&](auto& action) { instruction.action = std::move(action); }, task.action);
    const std::vector<BufferId> writes = instruction.writes();
    for (const BufferId buffer : instruction.reads()) need(buffer);
    const auto* compute = std::get_if<Compute>(&instruction.action);
    if (phase_ == Phase::kEpilogue && compute != nullptr &&
        (compute->op.in_place() || ops::is_fused_without_sums(compute->op))) {
      for (const BufferId buffer : instruction.reads()) {
        if (sending_.contains(buffer) && std::ranges::count(plan_.inputs, buffer, &Binding::buffer) > 0)
          finish_sending(buffer);
      }
    }
    const size_t stage = compute == nullptr ? stage_of(writes[0]) : stage_at(plan_, compute->loops.mesh.first);
    body(stage).push_back({std::move(instruction)});
    for (const BufferId buffer : writes) ready(buffer);
  }

  // Only then may the source be overwritten, as a tied weight is by its update.
  void finish_sending(BufferId source) {
    for (auto send = sending_.find(source); send != sending_.end(); send = sending_.find(source)) {
      const int id = send->second;
      body(begun_[id].key.from_stage).push_back({{Wait{id}}});
      std::erase_if(sending_, [id](const auto& entry) { return entry.second == id; });
    }
  }

  // A lane runs in order, so what follows in the same lane need not wait for its source.
  bool can_begin(size_t task) const {
    const BufferState& source = buffers_[ends(task).from];
    if (source.is != Is::kInFlight) return source.is == Is::kReady;
    return !queued(task)->joins_stages() && begun_[source.begun].key.lane == queued(task)->lane;
  }

  void offer_takers(BufferId buffer) {
    for (const size_t task : buffers_[buffer].takers) {
      if (can_begin(task)) put_in_bucket(task);
    }
  }
  void ready(BufferId buffer) {
    buffers_[buffer].is = Is::kReady;
    offer_takers(buffer);
  }

  void put_in_bucket(size_t task) {
    const Conversion conversion = ends(task);
    if (buffers_[conversion.to].is != Is::kAbsent) return;
    buffers_[conversion.to].is = Is::kBucketed;
    const Key key = key_of(task);
    Bucket& bucket = open_[key];
    bucket.conversions.push_back(conversion);
    bucket.bytes += bytes_of(conversion.from) / (key.per_micro_batch ? plan_.micro_batches : 1);
    if (bucket.bytes >= (crosses_tiers(key.kind) ? std::min(bucket_bytes_, tier_window_) : bucket_bytes_)) start(key);
  }

  // Begins the task, and whatever it depends on.
  void force(size_t task) {
    const auto [from, to] = ends(task);
    if (buffers_[to].is == Is::kAbsent) {
      if (buffers_[from].maker) force(*buffers_[from].maker);
      if (!can_begin(task)) need(from);
      put_in_bucket(task);
    }
    if (buffers_[to].is == Is::kBucketed) start(key_of(task));
  }

  void prefetch(Window& gathers, bool fetches) {
    const int64_t window = fetches ? tier_window_ : std::max(gathers.size(), 2 * bucket_bytes_);
    if (gathers.open_bytes > window / 2) return;
    std::vector<size_t> taken;
    for (; !gathers.waiting.empty() && gathers.open_bytes < window; gathers.waiting.pop_front()) {
      const size_t task = gathers.waiting.front();
      const auto [from, to] = ends(task);
      if (buffers_[to].is != Is::kAbsent) continue;
      if (fetches && gathers.open_bytes + own_bytes_of(to) > window) break;
      if (buffers_[from].is == Is::kBucketed) force(*buffers_[from].maker);
      if (tasks_[task].phase != phase_ || !(can_begin(task) || (carries_weight(task) && make_early(from)))) break;
      put_in_bucket(taken.emplace_back(task));
      gathers.open_bytes += own_bytes_of(to);
      buffers_[to].prefetched = true;
    }
    for (const size_t task : taken) force(task);
  }

  void leave_window(BufferId buffer) {
    for (BufferId hop = buffer; buffers_[hop].maker; hop = ends(*buffers_[hop].maker).from) {
      if (std::exchange(buffers_[hop].prefetched, false))
        gathers_of(*buffers_[hop].maker).open_bytes -= own_bytes_of(hop);
    }
  }

  void need(BufferId buffer) {
    BufferState& state = buffers_[buffer];
    if (state.late_maker && !added_[*state.late_maker]) add_local(*state.late_maker);
    if (!state.maker) return;
    leave_window(buffer);
    if (tasks_[*state.maker].just_in_time)
      prefetch(gathers_of(*state.maker), crosses_tiers(queued(*state.maker)->kind));
    leave_window(buffer);  // It may only now have begun, with those that follow it.
    force(*state.maker);
    await(state.begun);
  }

  void start(Key key) {
    const int id = static_cast<int>(begun_.size());
    const Bucket bucket = begun_.emplace_back(Begun{key, std::move(open_.extract(key).mapped())}).bucket;
    const bool joins_stages = key.lane == Boxing::kFirstSendLane;
    // A sender may be ahead by as many micro-batches as lie between the two stages in the pipeline.
    const int distance = std::abs(static_cast<int>(key.to_stage) - static_cast<int>(key.from_stage));
    const int window = joins_stages && key.per_micro_batch ? distance + 1 : 0;
    const Entry entry{{Boxing{key.kind, key.axis, bucket.conversions, joins_stages ? next_lane_++ : key.lane, window},
                       {},
                       repeats(phase_) && !key.per_micro_batch},
                      id};
    body(key.from_stage).push_back(entry);
    for (const Conversion& conversion : bucket.conversions) {
      buffers_[conversion.to].is = Is::kInFlight;
      buffers_[conversion.to].begun = id;
      if (joins_stages && window == 0) sending_.emplace(conversion.from, id);
    }
    if (joins_stages) return stages_[key.to_stage].receives.at(static_cast<size_t>(phase_)).push_back(entry);
    stages_[key.from_stage].lanes.at(key.lane).push_back(id);
    for (const Conversion& conversion : bucket.conversions) offer_takers(conversion.to);
    if (reduces(key.kind) && key.lane == Boxing::kWeightLane && !entry.instruction.last_micro_batch_only)
      limit_reductions(stages_[key.from_stage]);
    if (key.kind == BoxingKind::kOffload) limit_offloading(stages_[key.from_stage], tier_window_);
  }

  // Until it is awaited, a copy to the next tier holds its source.
  void limit_offloading(const StageState& stage, int64_t window) {
    const std::deque<int>& lane = stage.lanes[Boxing::kOffloadLane];
    int64_t bytes = 0;
    for (auto id = lane.rbegin(); id != lane.rend(); ++id) {
      for (const Conversion& conversion : begun_[*id].bucket.conversions) bytes += own_bytes_of(conversion.from);
      if (bytes >= window) return await(*id);
    }
  }

  // Until it is awaited, a reduction holds its whole unreduced gradients.
  void limit_reductions(const StageState& stage) {
    const std::deque<int>& lane = stage.lanes[Boxing::kWeightLane];
    const int64_t window = std::max(stage.reduced_bytes / kWindows, 8 * bucket_bytes_);
    int64_t bytes = 0;
    int count = 0;
    for (auto id = lane.rbegin(); id != lane.rend(); ++id) {
      if (!reduces(begun_[*id].key.kind)) continue;
      if (bytes > window && count > 2) return await(*id);
      bytes += begun_[*id].bucket.bytes;
      ++count;
    }
  }

  // Whatever is ahead of it in its lane has ended too, and so is awaited with it.
  void await(int id) {
    if (begun_[id].awaited) return;
    const Key key = begun_[id].key;
    std::vector<int> ended = {id};
    if (key.lane < Boxing::kFirstSendLane) {
      std::deque<int>& lane = stages_[key.to_stage].lanes.at(key.lane);
      const auto after = std::ranges::find(lane, id) + 1;
      ended.assign(lane.begin(), after);
      lane.erase(lane.begin(), after);
    }
    for (const int each : ended) {
      begun_[each].awaited = true;
      body(key.to_stage).push_back({{Wait{each}}});
      for (const Conversion& conversion : begun_[each].bucket.conversions) buffers_[conversion.to].is = Is::kReady;
    }
    for (const int each : ended) {
      for (const Conversion& conversion : begun_[each].bucket.conversions) offer_takers(conversion.to);
    }
  }

  void assemble(size_t number, Schedule order) {
    Stage& stage = plan_.stages[number];
    std::map<int, int> positions;
    auto append = [&](std::vector<Entry>& entries) {
      for (Entry& entry : entries) {
        if (entry.id >= 0) positions[entry.id] = static_cast<int>(stage.instructions.size());
        if (auto* wait = std::get_if<Wait>(&entry.instruction.action))
          wait->instruction = positions.at(wait->instruction);
        stage.instructions.push_back(std::move(entry.instruction));
      }
      return static_cast<int>(stage.instructions.size());
    };
    std::array<Passage, kPhases> passages;
    for (size_t phase = 0; phase < kPhases; ++phase) {
      passages[phase] = {static_cast<int>(stage.instructions.size()), append(stages_[number].receives[phase]),
                         append(stages_[number].bodies[phase])};
    }
    stage.passes = order_passes(passages, order, static_cast<int>(number), static_cast<int>(stages_.size()),
                                plan_.micro_batches, laps_);
  }

  Plan plan_;
  std::vector<Draft::Task> tasks_;
  int64_t bucket_bytes_;
  int64_t tier_window_;
  Phase phase_ = Phase::kPrologue;
  int laps_ = 1;
  std::vector<StageState> stages_;
  std::vector<BufferState> buffers_;
  std::map<size_t, int64_t> put_off_bytes_;  // By task.
  std::vector<bool> added_;                  // By local task.
  std::map<Key, Bucket> open_;
  std::deque<Begun> begun_;
  std::multimap<BufferId, int> sending_;  // The sources of sends that happen once, until the sender has waited.
  int next_lane_ = Boxing::kFirstSendLane;
};

}  // namespace

Plan schedule(Draft draft, Schedule order, int64_t bucket_bytes, int64_t tier_window) {
  return Scheduler(std::move(draft), bucket_bytes, tier_window).run(order);
}

}  // namespace meshwright
