#include "planner/choosing/space.h"

#include <algorithm>
#include <functional>
#include <set>

#include "autoparallel/cost/cost_model.h"
#include "ops/layouts.h"
#include "ops/matrices.h"
#include "planner/graph/widest_stretch.h"

namespace meshwright {
namespace {

// In a smaller graph every op chooses for itself.
constexpr size_t kTiedFrom = 1000;
// Micro-batches are ruled out when more than this part of the work would have to stay outside them.
constexpr double kMostLeftOut = 0.1;
// With many more micro-batches than stages, the pipeline's idle time is small already.
constexpr int kMostMicroBatchesPerStage = 32;
constexpr int kMostChunks = 256;
// With fewer rows in a chunk, a matmul spends its time on reading the weight.
constexpr int kLeastChunkRows = 16;

StepAnalysis analysis_of(Step step, const Hardware& hardware, const Pins& pins) {
  const bool tied = !pins.random_plan && step.graph.ops.size() >= kTiedFrom;
  return {std::move(step), int64_t{pins.data.value_or(hardware.ranks())} * pins.micro_batches.value_or(1), tied,
          hardware.capabilities.fuses};
}

}  // namespace

Form::Form(Step step, const Hardware& hardware, const Pins& pins)
    : analysis(analysis_of(std::move(step), hardware, pins)), forward_order(lay_out(analysis, hardware.per_second)) {}

Space::Space(Step step, const Hardware& hardware, const Pins& pins, std::optional<Candidate> settled)
    : hardware_(hardware), pins_(pins), settled_(std::move(settled)), whole_(std::move(step), hardware, pins) {
  const StepAnalysis& analysis = whole_.analysis;
  for (size_t index = 0; index < analysis.graph().ops.size(); ++index) {
    if (analysis.flops(index) == 0) continue;
    const auto runs = static_cast<double>(analysis.step.parts[analysis.step.places[index].part].runs);
    work_seconds_ += runs * arithmetic_seconds(analysis, index, hardware.per_second);
    has_backward_ = has_backward_ || analysis.graph().ops[index].backward;
  }
}

const Form* Space::chained() {
  if (!chained_) {
    Chained result = chain_micro_batches(whole_.analysis);
    obstacle_ = std::move(result.obstacle);
    const bool worthwhile = result.step && (pins_.random_plan || result.left_out_share <= kMostLeftOut);
    chained_ = worthwhile ? std::make_unique<Form>(std::move(*result.step), hardware_, pins_) : nullptr;
  }
  return chained_->get();
}

const Space::Chunked& Space::chunked() {
  if (chunked_) return *chunked_;
  chunked_.emplace();
  if (const std::optional<WidestStretch> stretch = find_widest_stretch(whole_.analysis)) {
    Chained result = chain_chunks(whole_.analysis, stretch->ops);
    if (result.step)
      chunked_ = {std::make_unique<Form>(std::move(*result.step), hardware_, pins_), result.rows, stretch->bytes};
  }
  return *chunked_;
}

const Form& Space::form(const Candidate& candidate) {
  if (candidate.micro_batches == 1) return whole_;
  return candidate.chunked ? *chunked().form : *chained();
}

std::vector<Candidate> Space::chunked_variants(const Candidate& mesh, int64_t room) {
  std::vector<Candidate> found;
  if (mesh.stages > 1 || pins_.micro_batches) return found;
  Candidate candidate = mesh;
  candidate.chunked = true;
  const int most = std::min<int>(most_micro_batches(candidate) / kLeastChunkRows, kMostChunks);
  for (candidate.micro_batches = 2; candidate.micro_batches <= most; candidate.micro_batches *= 2) {
    if (chunked().bytes / hardware_.ranks() / candidate.micro_batches <= room) found.push_back(candidate);
  }
  return found;
}

bool Space::can_interleave(const Candidate& candidate, int laps) const {
  return !settled_ && has_backward_ && candidate.stages > 1 &&
         whole_.forward_order.layers() >= candidate.stages * laps &&
         pinned_stages(whole_.analysis, whole_.forward_order) == 1;
}

int Space::most_micro_batches(const Candidate& mesh) {
  if (mesh.chunked) return static_cast<int>(std::clamp<int64_t>(chunked().rows / hardware_.ranks(), 1, INT16_MAX));
  const int64_t rows = whole_.analysis.classes.rows();
  const int64_t each = share_of(rows, mesh.data_ranks(), 0).length;
  return each > 1 && chained() != nullptr ? static_cast<int>(std::min<int64_t>(each, INT16_MAX)) : 1;
}

std::optional<size_t> Space::pinned_axes() const {
  std::set<size_t> counts;
  for (const Op& op : whole_.analysis.graph().ops) {
    if (ops::is<ops::Pin>(op)) counts.insert(ops::Pin{{op}}.states().size());
  }
  require(counts.size() <= 1, "mw.pin takes one state for each mesh axis, but its calls give ", join(counts, " and "));
  return counts.empty() ? std::nullopt : std::optional(*counts.begin());
}

std::optional<int> Space::wanted_stages() const {
  return pins_.data && pins_.tensor ? hardware_.ranks() / (*pins_.data * *pins_.tensor * pins_.context.value_or(1))
                                    : pins_.pipeline;
}

std::vector<int> Space::stage_counts() const {
  const int ranks = hardware_.ranks();
  const int by_modules = pinned_stages(whole_.analysis, whole_.forward_order);
  const int most = std::max({whole_.forward_order.layers(), by_modules, 1});
  const int spread =
      pins_.data.value_or(pins_.expert.value_or(1)) * pins_.tensor.value_or(1) * pins_.context.value_or(1);
  const std::optional<int> wanted = wanted_stages();
  std::vector<int> counts = divisors_of(wanted.value_or(ranks / spread));
  require(counts.back() >= by_modules, "a module is pinned to stage ", by_modules - 1, ", but ", ranks,
          " ranks under the parallel pins leave room for only ", counts.back(),
          counts.back() == 1 ? " stage" : " stages");
  std::erase_if(counts, [&](int count) { return count < by_modules; });
  const auto too_many = std::ranges::upper_bound(counts, most);
  counts.erase(std::max(too_many, counts.begin() + 1), counts.end());
  return wanted ? std::vector{counts.back()} : counts;
}

std::vector<Candidate> Space::meshes() {
  std::vector<Candidate> found;
  if (settled_) {
    // Several axes that are free from the start lead the search astray, so they are also tried with roles first.
    found = {*settled_};
    for (const Role inner : {Role::kData, Role::kTensor}) {
      if (settled_->axes.size() == 1 || settled_->roles.back() != Role::kMixed || !has_work()) break;
      if (inner == Role::kData ? pins_.data : pins_.tensor) continue;
      std::vector<Role>& roles = found.emplace_back(*settled_).roles;
      std::ranges::replace(roles, Role::kMixed, Role::kData);
      roles.back() = inner;
    }
    return found;
  }
  const std::optional<size_t> axes = pinned_axes();
  const FactorClasses& classes = whole_.analysis.classes;
  MeshNeeds needs{1, pins_.data, pins_.tensor, axes, pins_.expert, pins_.context};
  if (classes.positions() > 0 && !classes.batch_is_positions()) needs.long_rows = classes.rows();
  for (const int stages : stage_counts()) {
    needs.stages = stages;
    // The ranks of the stages that the graph cannot fill go to the batch.
    if (needs.data && needs.tensor) needs.data = hardware_.ranks() / stages / *needs.tensor / needs.context.value_or(1);
    std::ranges::move(list_meshes(hardware_, needs), std::back_inserter(found));
  }
  const bool is_open = !pins_.pipeline && !pins_.data && pinned_stages(whole_.analysis, whole_.forward_order) == 1;
  for (needs.stages = 2; is_open && needs.stages <= whole_.forward_order.layers(); needs.stages *= 2)
    std::ranges::move(list_unequal_meshes(hardware_, needs), std::back_inserter(found));
  require(!found.empty() || axes, "a mesh has at most ", kMostAxes,
          " axes, but the pins ask for one each for the batch, the experts, the positions and the weights. Pin one of "
          "them to 1.");
  require(!found.empty(), "mw.pin names ", axes.value_or(0), " mesh axes, but ", hardware_.ranks(),
          " ranks under the parallel pins form no mesh with that many");
  // A ZeRO level is about the ranks that divide the batch, so it asks for some.
  if (pins_.zero && std::ranges::any_of(found, &Candidate::has_replicas))
    std::erase_if(found, std::not_fn(&Candidate::has_replicas));
  auto has_micro_batches = [&](const Candidate& candidate) {
    return most_micro_batches(candidate) >= *pins_.micro_batches;
  };
  if (pins_.micro_batches > 1 && std::ranges::any_of(found, has_micro_batches))
    std::erase_if(found, std::not_fn(has_micro_batches));
  // Likewise a schedule of laps is about stages.
  auto has_laps = [&](const Candidate& candidate) { return can_interleave(candidate, 2); };
  const bool interleaves = pins_.schedule == Schedule::kInterleaved && std::ranges::any_of(found, has_laps);
  if (interleaves) std::erase_if(found, std::not_fn(has_laps));
  for (Candidate& candidate : found) {
    candidate.zero = pins_.zero;
    candidate.laps = interleaves ? 2 : 1;
  }
  return found;
}

std::optional<Candidate> Space::one_device() const {
  const bool is_pinned = pins_.has_degrees() || pins_.zero || pins_.micro_batches || pins_.schedule || pinned_axes() ||
                         pins_.offload == Offload::kAlways || pinned_stages(whole_.analysis, whole_.forward_order) > 1;
  if (settled_ || is_pinned || !has_work() || hardware_.ranks() == 1) return std::nullopt;
  return Candidate{.axes = {1}, .roles = {Role::kMixed}, .stages = hardware_.ranks(), .alone = true};
}

std::vector<Candidate> Space::variants(const Candidate& mesh, bool saving_memory) {
  std::set<int> counts = {1};
  if (pins_.micro_batches) {
    counts = {*pins_.micro_batches > 1 ? std::min(*pins_.micro_batches, most_micro_batches(mesh)) : 1};
  } else if (!mesh.alone && (mesh.stages > 1 || saving_memory) && most_micro_batches(mesh) > 1) {
    const int most =
        std::min(most_micro_batches(mesh), saving_memory ? INT16_MAX : kMostMicroBatchesPerStage * mesh.stages);
    counts = {most};
    for (int micro_batches = mesh.stages; micro_batches < most; micro_batches *= 2) counts.insert(micro_batches);
  }
  std::vector<Candidate> found;
  for (const int micro_batches : counts) found.emplace_back(mesh).micro_batches = micro_batches;
  return found;
}

Candidate Space::draw(std::mt19937_64& random) {
  auto pick = [&](const std::vector<int>& items) { return items[random() % items.size()]; };
  Candidate candidate{.stages = pick(divisors_of(hardware_.ranks()))};
  for (int left = hardware_.ranks() / candidate.stages; left > 1; left /= candidate.axes.back()) {
    const std::vector<int> sizes = divisors_of(left);
    candidate.axes.push_back(candidate.axes.size() + 1 == kMostAxes ? left : pick({sizes.begin() + 1, sizes.end()}));
  }
  if (candidate.axes.empty()) candidate.axes = {1};
  if (const int units = candidate.stages * candidate.axes[0]; units > 2 && random() % 4 == 0) {
    candidate.stages = 2 + static_cast<int>(random() % (units - 2));
    candidate.axes[0] = (units + candidate.stages - 1) / candidate.stages;
    candidate.narrow_stages = candidate.stages * candidate.axes[0] - units;
    candidate.narrow_axis = candidate.narrow_stages > 0 ? candidate.axes[0] - 1 : 0;
  }
  candidate.roles.assign(candidate.axes.size(), Role::kMixed);
  if (random() % 3 == 0) candidate.zero = 3;
  if (const int micro_batches = pick({1, 2, 3, 4}); micro_batches > 1 && chained() != nullptr)
    candidate.micro_batches = micro_batches;
  if (candidate.stages > 1 && random() % 3 == 0) candidate.laps = pick({2, 3});
  if (candidate.micro_batches > 1 && random() % 4 == 0) candidate.chunked = chunked().form != nullptr;
  return candidate;
}

Stages Space::stages(const Candidate& candidate) {
  const Form& own = form(candidate);
  if (candidate.alone) return Stages(own.analysis.graph().ops.size());
  const bool trains = has_backward_ && own.forward_order.layers() > 0;
  if (settled_ && !trains) return follow_inputs(own.analysis, candidate);
  return cut_stages(own.analysis, own.forward_order, candidate, hardware_);
}

std::vector<std::string> Space::relaxations(const Candidate& chosen) {
  std::vector<std::string> notices;
  if (!has_work() || pins_.random_plan) return notices;
  auto relax = [&](const char* key, const std::string& why) {
    notices.push_back(concat(key, " is relaxed for one graph: ", why));
  };
  const int layers = whole_.forward_order.layers();
  if (wanted_stages() > chosen.stages && !settled_) {
    relax("parallel.pipeline",
          concat("it has ", layers, layers == 1 ? " layer" : " layers", " with weights, too few for ", *wanted_stages(),
                 " stages, and so has ", chosen.stages));
  }
  const int64_t rows = whole_.analysis.classes.rows();
  if (pins_.data > 1 && rows == 0) relax("parallel.data", "it has no batch of more than one row");
  if (pins_.tensor > 1 && layers == 0 && !has_backward_) relax("parallel.tensor", "none of its matmuls uses a weight");
  if (pins_.expert > 1 && std::ranges::none_of(whole_.analysis.graph().ops, ops::is<ops::Grouped>))
    relax("parallel.expert", "it has no experts, so those ranks divide its batch");
  if (pins_.context > 1 && whole_.analysis.classes.positions() == 0)
    relax("parallel.context", "it has no attention over several positions, so those ranks divide its batch");
  if (pins_.micro_batches > chosen.micro_batches) {
    const std::string too_few =
        concat("its batch of ", rows, " rows on ", chosen.data_ranks(), chosen.data_ranks() == 1 ? " rank" : " ranks",
               " gives only ", chosen.micro_batches, " of the ", *pins_.micro_batches);
    relax("parallel.micro_batches", chained() == nullptr ? obstacle_ : too_few);
  }
  if (const std::optional<size_t> axes = pinned_axes(); axes && axes != chosen.axes.size()) {
    relax("mw.pin", concat("it names ", *axes, " axes, but the weights lie on a mesh of ", chosen.axes.size()));
  }
  return notices;
}

}  // namespace meshwright
