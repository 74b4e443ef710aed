#include "planner/explain/shortage.h"

#include <algorithm>
#include <cmath>
#include <iomanip>

#include "ops/offloading.h"
#include "planner/explain/memory_breakdown.h"
#include "planner/explain/summary.h"

namespace meshwright {
namespace {

constexpr size_t kModulesShown = 3;
// A later step is planned apart from the first, and may come out a little larger.
constexpr double kMargin = 1.02;
constexpr int kMostTries = 6;
constexpr int kMostRanks = 1 << 12;

int64_t with_margin(int64_t bytes) { return static_cast<int64_t>(kMargin * static_cast<double>(bytes)); }

// As memory.limit takes it.
std::string spell_limit(int64_t bytes) {
  const int shift = bytes < (int64_t{64} << 20) ? 10 : 20;
  return concat((bytes >> shift) + 1, shift == 10 ? "KiB" : "MiB");
}

// More nodes of the same kind, or more devices if there is only one node.
Hardware grown(Hardware hardware, double factor) {
  int& count = hardware.nodes == 1 && hardware.devices_per_node > 1 ? hardware.devices_per_node : hardware.nodes;
  count = std::max(count + 1, static_cast<int>(std::ceil(std::min<double>(count * factor, kMostRanks + 1))));
  return hardware;
}

std::string advise_on_devices(Step step, Conditions conditions, int64_t peak_bytes) {
  for (Step::Slot& slot : step.slots) slot.now = {};
  const int ranks = conditions.hardware.ranks();
  const int64_t held = conditions.held_on({{ranks}});
  Pins& pins = conditions.pins;
  const bool pinned = pins.has_degrees();
  pins.release_degrees();
  pins.random_plan.reset();
  for (int tries = 0; tries < kMostTries; ++tries) {
    const double factor = static_cast<double>(peak_bytes) / static_cast<double>(conditions.usable_bytes());
    const Hardware next = grown(conditions.hardware, std::max(factor, tries < 2 ? 1.0 : 1.5));
    if (next.ranks() > kMostRanks) break;
    conditions.hardware = next;
    conditions.held_bytes.assign(next.ranks(), held * ranks / next.ranks());
    try {
      Space space(step, conditions.hardware, pins, std::nullopt);
      Stopwatch watch;
      peak_bytes = with_margin(choose_leanest(space, conditions, watch).plan.peak_bytes);
    } catch (const Error&) {
      continue;  // The script's own pins allow no mesh of this many.
    }
    if (peak_bytes > conditions.usable_bytes()) continue;
    return concat(next.ranks(), " devices would do at this limit", pinned ? ", without the pinned degrees." : ".");
  }
  return concat("More devices would not do at this limit: ", conditions.hardware.ranks(), " would each need ",
                spell_bytes(static_cast<double>(peak_bytes)), '.');
}

// A first step makes its state where a later one fetches it. What is larger than this is streamed in both.
int64_t later_fetches(const Step& step) {
  int64_t bytes = 0;
  for (const Step::Slot& slot : step.slots) {
    if (slot.born) bytes = std::max(bytes, step.graph.values[step.graph.ops[slot.first_port].outputs[0]].bytes());
  }
  return 2 * std::min(bytes, 2 * ops::kStreamedBytes);
}

std::string advise_on_offloading(Step step, Conditions conditions) {
  if (conditions.pins.may_offload()) return {};
  conditions.pins.offload = Offload::kAuto;
  conditions.pins.random_plan.reset();
  Space space(std::move(step), conditions.hardware, conditions.pins, std::nullopt);
  Stopwatch watch;
  const StepPlan plan = choose(space, conditions, watch).plan;
  if (plan.peak_bytes > conditions.usable_bytes()) return {};
  return concat("\nWith memory.offload=auto it would fit here, at a forecast ", spell_seconds(plan.time.total()),
                " for each run.");
}

}  // namespace

std::string explain_shortage(const Choice& leanest, Step step, const Conditions& conditions, bool updates_weights) {
  const int64_t peak = leanest.plan.peak_bytes + (conditions.pins.may_offload() ? later_fetches(step) : 0);
  const int64_t limit = conditions.hardware.memory_bytes;
  const int ranks = conditions.hardware.ranks();
  int64_t weight_bytes = 0;
  for (const Step::Slot& slot : step.slots) {
    if (slot.weight) weight_bytes += step.graph.values[step.graph.ops[slot.first_port].outputs[0]].bytes();
  }
  // Adam's two moments, and the gradients unless they are here already.
  const int more_copies = std::ranges::any_of(step.graph.ops, &Op::backward) ? 2 : 3;
  std::ostringstream text;
  text << "no plan fits " << (conditions.pins.memory_limit == limit ? "a memory.limit" : "the devices' free memory")
       << " of " << spell_bytes(static_cast<double>(limit)) << " on " << ranks << (ranks == 1 ? " device" : " devices")
       << ".\nThe smallest limit that would work is " << spell_limit(with_margin(peak)) << ", with "
       << leanest.decisions.name() << ". At its peak the fullest device holds:";
  for (const Contents& contents : break_down_memory(leanest)) {
    text << "\n  " << std::left << std::setw(22) << contents.kind << std::right << std::setw(9)
         << spell_bytes(static_cast<double>(contents.bytes));
    for (size_t place = 0; place < std::min(contents.modules.size(), kModulesShown); ++place) {
      const auto& [path, bytes] = contents.modules[place];
      text << (place == 0 ? "  " : ", ") << path << ' ' << spell_bytes(static_cast<double>(bytes));
    }
  }
  text << '\n' << advise_on_devices(step, conditions, peak);
  text << advise_on_offloading(std::move(step), conditions);
  if (conditions.pins.recompute == Recompute::kNever)
    text << "\nmemory.recompute is never, which keeps every activation.";
  if (!updates_weights && weight_bytes > 0) {
    text << "\nThis graph updates no weights. If the script goes on to, expect to need about "
         << spell_limit(peak + more_copies * weight_bytes / ranks) << " with Adam.";
  }
  return text.str();
}

}  // namespace meshwright
