#include "planner/choosing/trials.h"

#include <algorithm>
#include <limits>
#include <set>

#include "ops/definition.h"

namespace meshwright {
namespace {

// In the last, every stage that is still too full drops all that it can.
constexpr int kSqueezes = 5;
constexpr int kChunksAtOnce = 4;
// The backward pass of an MLP holds at most about so many values as large as the largest result of a matmul.
constexpr int kWideValues = 8;
// No forecast has the time in which ranks wait for each other's turn on a core, so one device wins a near tie.
constexpr double kOneDeviceCredit = 0.98;

int64_t widest_product(const StepPlan& step) {
  int64_t bytes = 0;
  for (const SegmentPlan& segment : step.segments) {
    for (const Instruction& instruction : segment.plan.stages[0].instructions) {
      const auto* compute = std::get_if<Compute>(&instruction.action);
      if (compute == nullptr || definition_of(compute->op).work != Work::kMatmul) continue;
      bytes = std::max(bytes, segment.plan.buffers[compute->op.outputs[0]].largest_bytes(segment.plan.micro_batches));
    }
  }
  return bytes;
}

}  // namespace

double Trials::best_seconds() const {
  return found() ? best_->plan.seconds() : std::numeric_limits<double>::infinity();
}

std::pair<bool, double> Trials::rank_of(int64_t peak_bytes, double seconds) const {
  return {!fits(peak_bytes), fits(peak_bytes) ? seconds : static_cast<double>(peak_bytes)};
}

std::optional<Trial> Trials::judge(Decisions& decisions) {
  if (conditions_.pins.offload == Offload::kAlways) {
    decisions.memory.tight = true;
    decisions.memory.offloaded.assign(decisions.candidate.stages, MemoryOptions::kAll);
  }
  std::optional<StepPlan> plan = lower(decisions, conditions_);
  lowered_ops_ += std::ssize(decisions.analysis->graph().ops);
  watch_.lap(Stopwatch::kLowering);
  if (!plan) return std::nullopt;
  stage_peaks_ = plan->stage_peaks;
  cannot_offload_ = plan->cannot_offload;
  widest_bytes_ = widest_product(*plan);
  trials_.push_back({decisions.name(), plan->time, plan->seconds(), plan->peak_bytes});
  const double seconds = plan->seconds() * (decisions.candidate.alone ? kOneDeviceCredit : 1);
  if (!best_ || rank_of(plan->peak_bytes, seconds) < rank_of(best_->plan.peak_bytes, best_->plan.seconds())) {
    best_ = {decisions, std::move(*plan)};
  }
  return trials_.back();
}

// False if a stage that is too full has nothing left to drop.
bool Trials::tighten(Decisions& decisions, int round) const {
  MemoryOptions& memory = decisions.memory;
  if (!std::exchange(memory.tight, true)) return true;
  const Candidate& candidate = decisions.candidate;
  memory.shed.resize(candidate.stages);
  for (int stage = 0; stage < candidate.stages; ++stage) {
    const auto [peak, exhausted] = stage_peaks_[stage];
    if (fits(peak)) continue;
    if (exhausted) return false;
    const int ahead = decisions.schedule == Schedule::kGpipe ? candidate.micro_batches : candidate.stages - stage;
    // The peak moves as values are dropped, so each round asks for more than is missing.
    const int64_t missing = (peak - conditions_.usable_bytes()) / std::min(ahead, candidate.micro_batches) + 1;
    memory.shed[stage] = round == kSqueezes - 1
                             ? MemoryOptions::kAll
                             : memory.shed[stage] + (missing << (round - 1)) + memory.shed[stage] / 8;
  }
  return true;
}

bool Trials::may_gain_by_chunks(const Decisions& decisions, const Trial& trial) const {
  return decisions.may_have_loops() && !conditions_.pins.micro_batches &&
         decisions.memory.chunks < MemoryOptions::kMostChunks && fits(trial.peak_bytes - kWideValues * widest_bytes_);
}

bool Trials::is_settled(const std::optional<Trial>& trial) const {
  return !trial || fits(trial->peak_bytes) || trial->seconds >= best_seconds();
}

// The peak moves as values go, and the copies that are under way add to it, so each round asks for more than is
// missing.
void Trials::offload_more(Decisions& decisions, std::optional<Trial>& trial) {
  for (int round = 0; round < kSqueezes && !is_settled(trial) && !cannot_offload_; ++round) {
    for (size_t stage = 0; stage < stage_peaks_.size(); ++stage) {
      const int64_t missing = stage_peaks_[stage].first - conditions_.usable_bytes();
      int64_t& bytes = decisions.memory.offloaded[stage];
      if (missing <= 0) continue;
      bytes = round == kSqueezes - 1 ? MemoryOptions::kAll : bytes + missing + (conditions_.tier_window() << round);
    }
    trial = judge(decisions);
  }
}

std::optional<Trial> Trials::squeeze(Decisions decisions) {
  MemoryOptions& memory = decisions.memory;
  std::optional<Trial> trial = judge(decisions);
  if (memory.offloads()) offload_more(decisions, trial);
  for (int round = memory.tight ? 1 : 0; round < kSqueezes; ++round) {
    if (is_settled(trial) || !tighten(decisions, round)) break;
    const int64_t before = trial->peak_bytes;
    trial = judge(decisions);
    // The peak lies where no activation is held, or only the last round can tell.
    if (trial && round > 0 && trial->peak_bytes >= before) round = std::max(round, kSqueezes - 2);
  }
  while (!is_settled(trial) && may_gain_by_chunks(decisions, *trial)) {
    memory.chunks *= kChunksAtOnce;
    const int64_t before = trial->peak_bytes;
    trial = judge(decisions);
    if (trial && trial->peak_bytes >= before) break;
  }
  if (memory.offloads() && !is_settled(trial) && fits(trial->peak_bytes - 4 * conditions_.tier_window())) {
    memory.copies_ahead = false;
    trial = judge(decisions);
  }
  return trial;
}

Choice Trials::conclude() && {
  Choice choice = std::move(*best_);
  std::ranges::stable_sort(trials_, {}, [&](const Trial& trial) { return rank_of(trial.peak_bytes, trial.seconds); });
  std::set<std::string> named = {choice.decisions.name()};
  std::ranges::copy_if(trials_, std::back_inserter(choice.runners_up),
                       [&](const Trial& trial) { return named.insert(trial.name).second; });
  return choice;
}

}  // namespace meshwright
