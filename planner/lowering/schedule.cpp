#include "planner/lowering/schedule.h"

#include <algorithm>
#include <deque>
#include <map>
#include "ops/fused.h"

namespace meshwright {
namespace {

// Of a stage's reductions, and of the weights that it gathers just in time, about this part is under way at once.
// More would only hold memory.
constexpr int64_t kWindows = 8;

class Scheduler {
 public:
  Scheduler(Draft draft, int64_t bucket_bytes)
      : plan_(std::move(draft.plan)),
        tasks_(std::move(draft.tasks)),
        bucket_bytes_(bucket_bytes),
        stages_(plan_.stages.size()),
        buffers_(plan_.buffers.size()) {}

  Plan run(Schedule order) && {
    for (size_t task = 0; task < tasks_.size(); ++task) {
      if (const Boxing* boxing = queued(task)) note(task, *boxing);
      laps_ = std::max(laps_, lap_of(tasks_[task].phase) + 1);
    }
    for (const Binding& input : plan_.inputs) ready(input.buffer);
    size_t next = 0;
    for (size_t phase = 0; phase < kPhases; ++phase) {
      phase_ = static_cast<Phase>(phase);
      const size_t first = next;
      for (; next < tasks_.size() && tasks_[next].phase == phase_; ++next) {
        if (queued(next) == nullptr) add_local(tasks_[next]);
      }
      for (size_t task = first; task < next; ++task) {
        if (queued(task) != nullptr) force(task);
      }
      while (!open_.empty()) start(open_.begin()->first);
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
  struct StageState {
    std::array<std::vector<Entry>, kPhases> receives;
    std::array<std::vector<Entry>, kPhases> bodies;
    std::array<std::deque<int>, Boxing::kFirstSendLane> lanes;  // What has begun and is not yet awaited.
    int64_t reduced_bytes = 0;
    std::deque<size_t> gathers;  // The tasks that are just in time, and have not begun.
    int64_t gathered_bytes = 0;
    int64_t prefetched_bytes = 0;
  };
  struct BufferState {
    enum class Is : uint8_t { kAbsent, kBucketed, kInFlight, kReady };
    Is is = Is::kAbsent;
    std::optional<size_t> maker;  // If that is a queued task.
    std::vector<size_t> takers;   // The queued tasks that read it.
    int begun = -1;
    bool prefetched = false;
  };
  using Is = BufferState::Is;

  const Boxing* queued(size_t task) const {
    const auto* boxing = std::get_if<Boxing>(&tasks_[task].action);
    return boxing != nullptr && communicates(boxing->kind) ? boxing : nullptr;
  }
  Conversion ends(size_t task) const { return queued(task)->conversions[0]; }
  size_t stage_of(BufferId buffer) const { return plan_.buffers[buffer].mesh.first / plan_.stages[0].mesh.ranks(); }
  int64_t bytes_of(BufferId buffer) const { return plan_.buffers[buffer].type.bytes(); }
  Key key_of(size_t task) const {
    const Boxing& boxing = *queued(task);
    const auto [from, to] = ends(task);
    return {boxing.kind,    boxing.axis,  boxing.lane,
            stage_of(from), stage_of(to), plan_.buffers[to].micro_batch.has_value()};
  }
  static bool reduces(BoxingKind kind) { return kind == BoxingKind::kReduceScatter || kind == BoxingKind::kAllReduce; }
  std::vector<Entry>& body(size_t stage) { return stages_[stage].bodies.at(static_cast<size_t>(phase_)); }

  void note(size_t task, const Boxing& boxing) {
    const auto [from, to] = ends(task);
    buffers_[to].maker = task;
    StageState& stage = stages_[stage_of(from)];
    if (tasks_[task].just_in_time) {
      stage.gathers.push_back(task);
      stage.gathered_bytes += bytes_of(to);
    } else {
      buffers_[from].takers.push_back(task);
    }
    if (reduces(boxing.kind) && boxing.lane == Boxing::kWeightLane) stage.reduced_bytes += bytes_of(from);
  }

  void add_local(Draft::Task& task) {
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
    const size_t stage =
        compute == nullptr ? stage_of(writes[0]) : compute->loops.mesh.first / plan_.stages[0].mesh.ranks();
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
    if (bucket.bytes >= bucket_bytes_) start(key);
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

  void prefetch(StageState& stage) {
    const int64_t window = std::max(stage.gathered_bytes / (2 * kWindows), 2 * bucket_bytes_);
    if (stage.prefetched_bytes > window / 2) return;
    std::vector<size_t> taken;
    for (; !stage.gathers.empty() && stage.prefetched_bytes < window; stage.gathers.pop_front()) {
      const size_t task = stage.gathers.front();
      const auto [from, to] = ends(task);
      if (buffers_[to].is != Is::kAbsent) continue;
      if (buffers_[from].is == Is::kBucketed) force(*buffers_[from].maker);
      if (tasks_[task].phase != phase_ || !can_begin(task)) break;
      put_in_bucket(taken.emplace_back(task));
      if (buffers_[from].maker && tasks_[*buffers_[from].maker].just_in_time)
        continue;  // A later hop of the same weight.
      stage.prefetched_bytes += bytes_of(to);
      buffers_[to].prefetched = true;
    }
    for (const size_t task : taken) force(task);
  }

  void need(BufferId buffer) {
    BufferState& state = buffers_[buffer];
    if (!state.maker) return;
    StageState& stage = stages_[stage_of(buffer)];
    for (BufferId hop = buffer; buffers_[hop].maker; hop = ends(*buffers_[hop].maker).from) {
      if (std::exchange(buffers_[hop].prefetched, false)) stage.prefetched_bytes -= bytes_of(hop);
    }
    if (tasks_[*state.maker].just_in_time) prefetch(stage);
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
  Phase phase_ = Phase::kPrologue;
  int laps_ = 1;
  std::vector<StageState> stages_;
  std::vector<BufferState> buffers_;
  std::map<Key, Bucket> open_;
  std::deque<Begun> begun_;
  std::multimap<BufferId, int> sending_;  // The sources of sends that happen once, until the sender has waited.
  int next_lane_ = Boxing::kFirstSendLane;
};

}  // namespace

Plan schedule(Draft draft, Schedule order, int64_t bucket_bytes) {
  return Scheduler(std::move(draft), bucket_bytes).run(order);
}

}  // namespace meshwright
