#include "planner/choosing/choice.h"

#include <algorithm>
#include <limits>
#include <map>
#include <set>

namespace meshwright {
namespace {

// So many candidates are lowered, and up to twice as many while none fits.
constexpr size_t kFinalists = 8;
// No more of them share a mesh.
constexpr int kFinalistsPerMesh = 2;
// So many degrees of data parallelism without stages are lowered in any case.
constexpr size_t kFinalistsWithoutStages = 3;
// Once a plan fits and so many ops have been lowered, each round has only its best finalists.
constexpr int64_t kManyOps = 250'000;
constexpr size_t kLeastFinalists = 2;
// Lowering plays every op in every micro-batch, so a pipeline of a very large graph is tried only with micro-batches
// that stay below so many. The search for the leanest plan still tries the most.
constexpr int64_t kMostPlayedOps = 1'500'000;
// Of the best, so many are searched again with their axes free of roles.
constexpr size_t kReleased = 2;
constexpr size_t kLeanFinalists = 10;
// An estimate misses overlap and idle time by up to about this factor.
constexpr double kEstimateSlack = 1.5;
// A candidate whose estimate is worse than the best forecast by this factor is not even lowered as a runner-up.
constexpr double kFinalistSlack = 2;
// The search counts no temporaries, and leaves the rest of the memory to them.
constexpr double kPlannedMemory = 0.9;
// A strategy that takes more of its allowance than this may have paid for memory with time.
constexpr double kBinding = 0.85;
// The saved activations that remain when those that need no matmul are dropped, and when all are that can be.
constexpr double kKeptCheaply = 0.5;
constexpr double kKeptAtLeast = 0.125;
// Of a step's time, what a second forward pass adds.
constexpr double kForwardShare = 0.3;
// Laps are tried for a pipeline that idles for more than this part of a step.
constexpr double kIdleWorthLaps = 0.1;
constexpr double kNever = std::numeric_limits<double>::infinity();

struct Searched {
  Candidate candidate;
  Allowance allowance;
  Strategy strategy;
  double estimate = 0;
  bool lowered = false;
};

// With a zero-bubble schedule, about half of a micro-batch idles for each stage after the first.
double slowdown(const Candidate& candidate) {
  return candidate.micro_batches == 1 ? candidate.stages : 1 + (candidate.stages - 1) / 2.0 / candidate.micro_batches;
}

bool pays_for_memory(const StepPlan& step) {
  auto crosses = [](const Instruction& instruction) {
    const auto* boxing = std::get_if<Boxing>(&instruction.action);
    return boxing != nullptr && crosses_tiers(boxing->kind);
  };
  return std::ranges::any_of(step.segments, [&](const SegmentPlan& segment) {
    return segment.recomputed_ops > 0 || std::ranges::any_of(segment.plan.stages, [&](const Stage& stage) {
             return std::ranges::any_of(stage.instructions, crosses);
           });
  });
}

class Chooser {
 public:
  Chooser(Space& space, const Conditions& conditions, Stopwatch& watch)
      : space_(space), conditions_(conditions), pins_(conditions.pins), watch_(watch), trials_(conditions, watch) {}

  void draw() {
    std::mt19937_64 random(*pins_.random_plan * 1000003 + space_.whole().analysis.graph().ops.size());
    const Candidate candidate = space_.draw(random);
    const Form& form = space_.form(candidate);
    Decisions decisions{&form.analysis, candidate, draw_strategy(form.analysis, candidate, random),
                        draw_stages(form.analysis, form.forward_order, candidate, random),
                        candidate.laps > 1 ? Schedule::kInterleaved : static_cast<Schedule>(random() % 3)};
    decisions.memory.tight = random() % 2 == 0;
    if (random() % 2 == 0) decisions.memory.shed.assign(candidate.stages, int64_t{1} << random() % 24);
    if (decisions.may_have_loops()) decisions.memory.chunks = 1 << random() % 3;
    if (pins_.may_offload()) decisions.memory.offloaded.assign(candidate.stages, int64_t{1} << random() % 24);
    decisions.memory.tight = decisions.memory.tight || pins_.may_offload();
    decisions.memory.copies_ahead = random() % 4 > 0;
    if (trials_.squeeze(decisions)) return;
    decisions.schedule = Schedule::kGpipe;
    trials_.squeeze(decisions);
  }

  void search() {
    const std::vector<Candidate> meshes = space_.meshes();
    search_meshes(meshes, false);
    lower_finalists();
    // Recomputation, micro-batches without a pipeline, and weights that are gathered for each use only cost time when
    // memory is ample.
    if (squeezed_) {
      search_meshes(meshes, true);
      lower_finalists();
      try_chunks();
    }
    if (squeezed_ && pins_.offload == Offload::kAuto) search_offloading(meshes);
    if (!trials_.found()) return;
    release_roles();
    try_laps();
    try_one_device();
  }

  void search_leanest() {
    trials_.forget_best();
    std::vector<Searched> lean;
    for (Candidate mesh : space_.meshes()) {
      if (!mesh.zero && mesh.has_replicas()) mesh.zero = 3;
      std::vector<Candidate> variants = space_.variants(mesh, true);
      // Micro-batches divide the activations, but their accumulators are there throughout.
      if (variants.size() > 2) variants.erase(variants.begin() + 1, variants.end() - 1);
      if (const std::vector<Candidate> chunked = space_.chunked_variants(mesh, INT64_MAX); !chunked.empty())
        variants.push_back(chunked.back());
      for (const Candidate& candidate : variants) {
        // The search sees little of temporaries, so the fastest strategy may turn out the smallest too.
        for (const bool least : {true, false})
          lean.push_back(solve(candidate, {INT64_MAX, least_kept(), least, pins_.may_offload()}));
      }
    }
    std::ranges::stable_sort(lean, {}, [](const Searched& each) { return each.strategy.counted_bytes; });
    if (lean.size() > kLeanFinalists) lean.resize(kLeanFinalists);
    for (const Searched& searched : lean) {
      Decisions decisions = decide(searched);
      decisions.memory = {true, std::vector(searched.candidate.stages, MemoryOptions::kAll)};
      if (decisions.may_have_loops() && !pins_.micro_batches) decisions.memory.chunks = MemoryOptions::kMostChunks;
      if (pins_.may_offload()) decisions.memory.offloaded = decisions.memory.shed;
      decisions.memory.copies_ahead = false;
      std::optional<Trial> trial = trials_.judge(decisions);
      if (!trial) decisions.schedule = Schedule::kGpipe;
      if (!trial) trial = trials_.judge(decisions);
      decisions.memory = {.tight = true, .offloaded = std::vector<int64_t>(decisions.memory.offloaded.size())};
      if (trials_.fits(trial.value().peak_bytes)) trials_.squeeze(decisions);
    }
  }

  bool found() const { return trials_.found(); }

  Choice conclude() && {
    Choice choice = std::move(trials_).conclude();
    choice.notices = space_.relaxations(choice.decisions.candidate);
    if (pins_.schedule && pins_.schedule != choice.decisions.schedule && space_.has_backward()) {
      const Schedule taken = choice.decisions.schedule;
      choice.notices.push_back(concat("parallel.schedule is relaxed to ", name_of(taken), " for one graph: ",
                                      taken == Schedule::kGpipe ? "some of its values flow against the pipeline"
                                                                : "its layers cannot go round several stages twice"));
    }
    return choice;
  }

 private:
  double least_kept() const { return pins_.recompute == Recompute::kNever ? 1 : kKeptAtLeast; }
  int64_t room() const {
    const int64_t bytes = conditions_.usable_bytes() - conditions_.held_on({{conditions_.hardware.ranks()}});
    return static_cast<int64_t>(kPlannedMemory * static_cast<double>(std::max<int64_t>(bytes, 0)));
  }
  // All that the search counts can be offloaded.
  Allowance allowance(double kept_share) const {
    return {offloads_ ? MemoryOptions::kAll : room(), kept_share, false, offloads_};
  }

  // Its plans meet those so far by their forecasts.
  void search_offloading(const std::vector<Candidate>& meshes) {
    offloads_ = true;
    std::vector<Searched> resident = std::exchange(searched_, {});
    too_large_.clear();
    search_meshes(meshes, false);
    lower_finalists();
    // If offloading the tables is enough, memory is ample.
    if (!trials_.found() || !trials_.best().decisions.memory.offloads() || pays_for_memory(trials_.best().plan)) {
      search_meshes(meshes, true);
      lower_finalists();
      try_chunks();
    }
    offloads_ = trials_.found() && trials_.best().decisions.memory.offloads();
    if (!offloads_) searched_ = std::move(resident);
  }

  // With the same degrees, fewer micro-batches and a lower ZeRO level hold no less.
  bool is_too_large(const Candidate& candidate) const {
    return std::ranges::any_of(too_large_, [&](const Candidate& large) {
      return large.stages == candidate.stages && large.narrow_stages == candidate.narrow_stages &&
             large.data_ranks() == candidate.data_ranks() && large.chunked == candidate.chunked &&
             large.laps == candidate.laps && large.micro_batches >= candidate.micro_batches &&
             large.zero >= candidate.zero;
    });
  }

  Searched solve(const Candidate& candidate, const Allowance& allowance, const Strategy* start = nullptr) {
    const StepAnalysis& analysis = space_.form(candidate).analysis;
    watch_.lap(Stopwatch::kAnalysis);
    Searched searched{candidate, allowance, find_strategy(analysis, candidate, conditions_.hardware, allowance, start)};
    const Strategy& strategy = searched.strategy;
    const double wide_stages = static_cast<double>(conditions_.hardware.ranks()) / candidate.mesh().ranks();
    searched.estimate =
        candidate.micro_batches == 1
            ? strategy.other_seconds
            : (strategy.micro_batch_seconds * slowdown(candidate) + strategy.other_seconds) / wide_stages;
    // The first activations to go cost next to nothing.
    const auto saved = static_cast<double>(std::max<int64_t>(strategy.saved_bytes, 1));
    const double excess =
        static_cast<double>(strategy.counted_bytes - allowance.bytes) + (1 - allowance.kept_share) * saved;
    const double dropped = std::clamp(excess / saved, 0.0, 1.0);
    searched.estimate *= 1 + kForwardShare * dropped * dropped;
    watch_.lap(Stopwatch::kSearch);
    return searched;
  }

  const Searched& solved(const Candidate& candidate, double kept_share) {
    for (const Searched& known : searched_) {
      if (known.candidate == candidate && known.allowance.kept_share == kept_share) return known;
    }
    return searched_.emplace_back(solve(candidate, allowance(kept_share)));
  }

  // The best of those that fit, with ever fewer activations kept. kNever if none does.
  double estimate(const Candidate& candidate, bool saving_memory) {
    double best = kNever;
    for (const double kept_share : {1.0, kKeptCheaply, kKeptAtLeast}) {
      if (kept_share > kKeptAtLeast && pins_.recompute == Recompute::kAlways) continue;
      const Searched& searched = solved(candidate, kept_share);
      const Strategy& strategy = searched.strategy;
      const bool binds =
          static_cast<double>(strategy.counted_bytes) > kBinding * static_cast<double>(searched.allowance.bytes);
      squeezed_ = squeezed_ || binds;
      if (strategy.fits) best = std::min(best, searched.estimate);
      const double irreducible = static_cast<double>(strategy.counted_bytes) -
                                 (kept_share - kKeptAtLeast) * static_cast<double>(strategy.saved_bytes);
      const bool hopeless = !strategy.fits && irreducible > static_cast<double>(searched.allowance.bytes);
      if (!binds || hopeless || !saving_memory || kept_share <= least_kept() || (strategy.fits && kept_share < 1))
        break;
    }
    return best;
  }

  // Time falls and then rises with the number of micro-batches, and with the tensor degree, so each is followed only so
  // far.
  void search_meshes(const std::vector<Candidate>& meshes, bool saving_memory) {
    std::map<std::pair<int, int>, double> best_by_stages;
    std::map<std::pair<int, int>, int> setbacks;
    for (const Candidate& mesh : meshes) {
      const std::pair stages = {mesh.stages, mesh.narrow_stages};
      if (setbacks[stages] >= 2) continue;
      double estimate = search_micro_batches(mesh, saving_memory);
      // Left to itself, the search splits what is stored, but reduces and gathers only once in a step.
      for (const int zero : {2, 3}) {
        if (!saving_memory || mesh.zero || !mesh.has_replicas()) break;
        Candidate thrifty = mesh;
        thrifty.zero = zero;
        estimate = std::min(estimate, search_micro_batches(thrifty, true));
      }
      double& best = best_by_stages.try_emplace(stages, kNever).first->second;
      setbacks[stages] = estimate > kEstimateSlack * best ? setbacks[stages] + 1 : 0;
      best = std::min(best, estimate);
    }
  }

  // Returns the best estimate among those that fit.
  double search_micro_batches(const Candidate& mesh, bool saving_memory) {
    double best = kNever;
    std::vector<Candidate> variants = space_.variants(mesh, saving_memory);
    // A pipeline does best with many micro-batches, and one stage with the fewest that fit.
    if (mesh.stages > 1) std::ranges::reverse(variants);
    for (const Candidate& candidate : variants) {
      if (candidate.zero == 2 && candidate.micro_batches == 1 && !pins_.zero)
        continue;  // It has no accumulators to split.
      const bool is_long = candidate.micro_batches * std::ssize(space_.whole().analysis.graph().ops) > kMostPlayedOps;
      if (is_long && mesh.stages > 1 && candidate != variants.back()) continue;
      const double bound = space_.work_seconds() / conditions_.hardware.ranks() * slowdown(candidate);
      if (bound > kEstimateSlack * best_estimate_) break;
      const double seconds = is_too_large(candidate) ? kNever : estimate(candidate, saving_memory);
      if (seconds == kNever) {
        if (mesh.stages > 1) break;
        continue;
      }
      if (seconds > best && (mesh.stages > 1 || candidate.micro_batches > 2)) break;
      best = std::min(best, seconds);
    }
    best_estimate_ = std::min(best_estimate_, best);
    return best;
  }

  void lower_finalists() {
    std::ranges::stable_sort(searched_, {},
                             [](const Searched& each) { return std::pair(!each.strategy.fits, each.estimate); });
    std::map<std::pair<std::vector<int>, std::vector<Role>>, int> by_mesh;
    size_t count = 0;
    for (Searched& searched : searched_) {
      const bool found = trials_.found();
      if (count >= (found ? (trials_.lowered_ops() > kManyOps ? kLeastFinalists : kFinalists) : 2 * kFinalists)) break;
      if (!searched.strategy.fits || searched.estimate > kFinalistSlack * trials_.best_seconds()) break;
      if (searched.lowered || is_too_large(searched.candidate)) continue;
      if (by_mesh[{searched.candidate.axes, searched.candidate.roles}]++ >= kFinalistsPerMesh && found) continue;
      searched.lowered = true;
      try_schedules(searched);
      ++count;
    }
    lower_without_stages();
    best_estimate_ = trials_.best_seconds();
  }

  // An estimate counts transfers in full, and one stage hides the most of them.
  void lower_without_stages() {
    std::set<int> data_ranks;
    for (Searched& searched : searched_) {
      const Candidate& candidate = searched.candidate;
      if (!trials_.found() || !searched.strategy.fits || searched.estimate > kFinalistSlack * trials_.best_seconds())
        return;
      if (candidate.stages > 1 || candidate.micro_batches > 1 || is_too_large(candidate)) continue;
      if (!data_ranks.insert(candidate.data_ranks()).second) continue;
      if (!std::exchange(searched.lowered, true)) try_schedules(searched);
      if (data_ranks.size() == kFinalistsWithoutStages) return;
    }
  }

  // Only the meshes without stages that came out best are tried so, each with ever more chunks until it fits.
  void try_chunks() {
    std::vector<Candidate> meshes;
    for (const Searched& searched : searched_) {
      const Candidate& mesh = searched.candidate;
      if (mesh.stages == 1 && mesh.micro_batches == 1 && meshes.size() < kReleased &&
          std::ranges::count(meshes, mesh) == 0)
        meshes.push_back(mesh);
    }
    for (const Candidate& mesh : meshes) {
      for (const Candidate& candidate : space_.chunked_variants(mesh, room())) {
        const Searched searched = solve(candidate, allowance(least_kept()));
        if (!searched.strategy.fits) continue;
        const size_t failures = too_large_.size();
        try_schedules(searched);
        if (too_large_.size() == failures && trials_.best().decisions.memory.shed.empty()) break;
      }
    }
  }

  // The strategy holds for any stages, so only the best pipeline is cut again.
  void try_laps() {
    if (pins_.schedule.value_or(Schedule::kInterleaved) != Schedule::kInterleaved) return;
    if (trials_.best().decisions.candidate.stages == 1 && best_pipeline_) {
      const auto& [decisions, time] = *best_pipeline_;
      if (time.total() - time.idle / 2 < trials_.best_seconds()) double_laps(decisions, time);
    }
    for (int laps = trials_.best().decisions.candidate.laps; trials_.best().decisions.candidate.laps == laps; laps *= 2)
      double_laps(trials_.best().decisions, trials_.best().plan.time);
  }

  void double_laps(Decisions decisions, TimeSpent time) {
    Candidate& candidate = decisions.candidate;
    candidate.laps *= 2;
    if (time.idle < kIdleWorthLaps * time.total() || candidate.micro_batches == 1 || candidate.laps > kMostLaps ||
        !space_.can_interleave(candidate, candidate.laps))
      return;
    decisions.stages = space_.stages(candidate);
    decisions.schedule = Schedule::kInterleaved;
    trials_.squeeze(decisions);
  }

  // A job that would have to recompute there is not small.
  void try_one_device() {
    const std::optional<Candidate> alone = space_.one_device();
    if (!alone || space_.work_seconds() >= trials_.best_seconds()) return;
    const Searched searched = solve(*alone, {});
    Decisions decisions{&space_.whole().analysis, *alone, searched.strategy, space_.stages(*alone)};
    trials_.judge(decisions);
  }

  bool is_pinned(Role role) const {
    if (role == Role::kContext) return pins_.context.has_value();
    return role == Role::kExpert || (role == Role::kData ? pins_.data : pins_.tensor);
  }

  // An axis without a role may divide nothing, which a job that asks to save memory has no use for.
  void release_roles() {
    if (pins_.zero || pins_.offload == Offload::kAlways) return;
    std::vector<Candidate> released;
    for (const Searched& searched : searched_) {
      Candidate candidate = searched.candidate;
      for (Role& role : candidate.roles) {
        if (!is_pinned(role)) role = Role::kMixed;
      }
      // Pinning one degree to 1 gives the other its role too.
      if (pins_.data == 1 || pins_.tensor == 1 || candidate.zero || candidate == searched.candidate) continue;
      if (std::ranges::count(released, candidate) > 0) continue;
      released.push_back(candidate);
      const Searched freed = solve(candidate, searched.allowance, &searched.strategy);
      const bool is_new = std::ranges::none_of(searched_, [&](const Searched& other) {
        return other.candidate.axes == candidate.axes && other.strategy.signatures == freed.strategy.signatures;
      });
      if (is_new) try_schedules(freed);
      if (released.size() == kReleased) return;
    }
  }

  Decisions decide(const Searched& searched) {
    const Candidate& candidate = searched.candidate;
    const auto [cut, added] =
        cuts_.try_emplace({candidate.stages, candidate.narrow_stages, candidate.laps, &space_.form(candidate)});
    if (added) cut->second = space_.stages(candidate);
    watch_.lap(Stopwatch::kStages);
    Schedule schedule = pins_.schedule.value_or(Schedule::kInterleaved);
    if (schedule == Schedule::kInterleaved && candidate.laps == 1) schedule = Schedule::kOneForwardOneBackward;
    return {&space_.form(candidate).analysis, candidate, searched.strategy, cut->second, schedule};
  }

  void try_schedules(const Searched& searched, bool again = false) {
    const Candidate& candidate = searched.candidate;
    Decisions decisions = decide(searched);
    if (offloads_) decisions.memory.offloaded.resize(candidate.stages);
    decisions.memory.tight =
        again || offloads_ || (searched.allowance.kept_share < 1 && pins_.recompute != Recompute::kAlways);
    const int64_t lowered_before = trials_.lowered_ops();
    // Only GPipe's order is safe when gradients or activations flow against the pipeline.
    std::optional<Trial> trial = trials_.squeeze(decisions);
    const bool flows = trial.has_value();
    if (!flows) decisions.schedule = Schedule::kGpipe;
    if (!flows) trial = trials_.squeeze(decisions);
    const bool was_squeezed =
        trials_.lowered_ops() - lowered_before > (flows ? 1 : 2) * std::ssize(decisions.analysis->graph().ops);
    squeezed_ = squeezed_ || was_squeezed || !trials_.fits(trial.value().peak_bytes);

    // Making an activation again may be quicker than its way there and back.
    if (offloads_ && pins_.offload == Offload::kAuto && pins_.recompute != Recompute::kNever) {
      for (const double kept_share : {kKeptCheaply, kKeptAtLeast}) {
        Decisions thrifty = decisions;
        thrifty.memory.shed.assign(
            candidate.stages,
            static_cast<int64_t>((1 - kept_share) * static_cast<double>(searched.strategy.saved_bytes)));
        const std::optional<Trial> other = trials_.squeeze(thrifty);
        if (!other || other->seconds >= trial->seconds) break;
        if (trials_.fits(other->peak_bytes)) trial = other;
      }
    }

    if (!trials_.fits(trial->peak_bytes)) {
      if (trial->seconds >= trials_.best_seconds()) return;
      if (offloads_) return too_large_.push_back(candidate);
      // The temporaries take more than was left to them, so the search is given that much less.
      Allowance less = searched.allowance;
      less.bytes = searched.strategy.counted_bytes - (trial->peak_bytes - conditions_.usable_bytes()) * 5 / 4;
      const std::optional<Searched> leaner =
          again || less.bytes <= 0 ? std::nullopt : std::optional(solve(candidate, less));
      return leaner && leaner->strategy.fits ? try_schedules(*leaner, true) : too_large_.push_back(candidate);
    }
    if (flows && candidate.stages > 1 && (!best_pipeline_ || trial->time.total() < best_pipeline_->second.total()))
      best_pipeline_ = {decisions, trial->time};
    // The zero-bubble schedule holds more, and at best removes the idle time.
    const bool may_gain = trial->seconds - trial->time.idle < trials_.best_seconds();
    if (flows && may_gain && !pins_.schedule && candidate.stages > 1 && candidate.micro_batches > 1 &&
        candidate.laps == 1 && space_.has_backward()) {
      decisions.schedule = Schedule::kZeroBubble;
      trials_.squeeze(decisions);
    }
  }

  Space& space_;
  const Conditions& conditions_;
  const Pins& pins_;
  Stopwatch& watch_;
  Trials trials_;
  std::vector<Searched> searched_;
  std::vector<Candidate> too_large_;
  std::map<std::tuple<int, int, int, const Form*>, Stages> cuts_;  // By stages, narrow ones and laps.
  std::optional<std::pair<Decisions, TimeSpent>> best_pipeline_;
  double best_estimate_ = kNever;
  bool squeezed_ = false;
  bool offloads_ = pins_.offload == Offload::kAlways;
};

}  // namespace

Choice choose(Space& space, const Conditions& conditions, Stopwatch& watch) {
  Chooser chooser(space, conditions, watch);
  if (conditions.pins.random_plan) chooser.draw();
  if (!chooser.found()) chooser.search();
  if (!chooser.found()) chooser.search_leanest();
  return std::move(chooser).conclude();
}

Choice choose_leanest(Space& space, const Conditions& conditions, Stopwatch& watch) {
  Chooser chooser(space, conditions, watch);
  chooser.search_leanest();
  return std::move(chooser).conclude();
}

}  // namespace meshwright
