#include "shim/recorder/tape/steps.h"

#include <algorithm>
#include <utility>

namespace meshwright {
namespace {

constexpr size_t kMostLaps = 8;
// A step with more distinct segments than this is planned segment by segment.
constexpr size_t kMostSegments = 64;

}  // namespace

void StepFinder::Lap::add(const StepTrace::Entry& entry) {
  const auto known = std::ranges::find(segments, entry.segment, &StepTrace::Entry::segment);
  if (known == segments.end()) return segments.push_back(entry);
  *known = {entry.segment, known->runs + entry.runs, entry.plan};
}

StepFinder::Outline StepFinder::Lap::outline() const {
  Outline outline;
  for (const StepTrace::Entry& entry : segments) outline.emplace_back(entry.segment, entry.runs);
  return outline;
}

StepTrace StepFinder::Lap::trace() const {
  StepTrace step{segments};
  std::ranges::copy_if(links, std::back_inserter(step.links), [&](const StepTrace::Link& link) {
    return std::ranges::count(segments, link.from.segment, &StepTrace::Entry::segment) > 0;
  });
  return step;
}

void StepFinder::note_run(int64_t segment, int plan, const std::vector<StepTrace::Port>& sources) {
  if (current_.segments.size() > kMostSegments) return;
  current_.add({segment, 1, plan});
  for (int index = 0; index < std::ssize(sources); ++index) {
    if (sources[index].segment >= 0) current_.links.insert({sources[index], {segment, index}});
  }
}

void StepFinder::forget(int64_t segment) {
  auto has_it = [&](const Outline& outline) {
    return std::ranges::count(outline, segment, &Outline::value_type::first) > 0;
  };
  std::erase_if(given_, has_it);
  std::erase_if(recent_, [&](const Lap& lap) { return has_it(lap.outline()); });
}

std::optional<StepTrace> StepFinder::end_lap() {
  ++laps_ended_;
  recent_.push_back(std::exchange(current_, {}));
  if (recent_.size() > 2 * kMostLaps) recent_.pop_front();
  auto alike = [](const Lap& a, const Lap& b) { return a.outline() == b.outline(); };
  for (ptrdiff_t laps = 1; 2 * laps <= std::ssize(recent_); ++laps) {
    const auto first = recent_.end() - laps;
    if (!std::equal(first, recent_.end(), first - laps, alike)) continue;
    Lap step;
    for (auto lap = first; lap != recent_.end(); ++lap) {
      for (const StepTrace::Entry& entry : lap->segments) step.add(entry);
    }
    Outline identity = step.outline();
    std::ranges::sort(identity);  // It may be met again from any of its laps.
    if (step.segments.size() > kMostSegments || !given_.insert(std::move(identity)).second) return std::nullopt;
    for (auto lap = first; lap != recent_.end(); ++lap) step.links.insert(lap->links.begin(), lap->links.end());
    return step.trace();
  }
  return std::nullopt;
}

std::optional<StepTrace> StepFinder::last_lap() const {
  if (recent_.empty() || recent_.back().segments.size() > kMostSegments) return std::nullopt;
  return recent_.back().trace();
}

}  // namespace meshwright
