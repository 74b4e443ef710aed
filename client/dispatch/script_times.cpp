#include "client/dispatch/script_times.h"

#include <algorithm>
#include <filesystem>
#include <utility>
#include <vector>

#include <array>
#include "base/error.h"
#include "base/text.h"

namespace meshwright {
namespace {

using Cause = ScriptTimes::Cause;
using Duration = ScriptTimes::Clock::duration;

constexpr std::chrono::microseconds kLongestRecording{500};  // Of one op, with the Python that leads to it.
// Two such spells are kept. Together they are shorter than what it takes for the launcher to ask.
constexpr int kStepsOfSpell = 4;
constexpr std::chrono::seconds kTimeOfSpell{1};
constexpr int64_t kLeastPercent = 10;
constexpr size_t kMostLines = 3;

struct Wording {
  const char* name;
  const char* advice;
};

// By cause.
constexpr std::array kWordings = {
    Wording{"reads",
            "Each read waits for the workers, and then they wait for the script. Add up values on the device, and read "
            "them every so many steps."},
    Wording{"new plans", "Each new shape is planned. Pad the inputs to a few fixed sizes."},
    Wording{"recording", "The step is too small for its number of ops. Use a larger batch, or torch.compile."},
    Wording{"inputs",
            "Profile the code that makes them, send them in a narrow type, keep the data on the device, or load "
            "batches in DataLoader workers."},
    Wording{"its own code", "Profile that code, or move it to another process."}};

template <class Key>
std::vector<std::pair<Key, Duration>> longest_first(const std::map<Key, Duration>& times) {
  std::vector<std::pair<Key, Duration>> sorted(times.begin(), times.end());
  std::ranges::stable_sort(sorted, std::greater(), &std::pair<Key, Duration>::second);
  return sorted;
}

}  // namespace

ScriptTimes& ScriptTimes::of_process() {
  static auto& times = *new ScriptTimes();
  return times;
}

void ScriptTimes::add(Cause cause, Place place, Clock::time_point now) {
  Duration time = now - std::exchange(last_, now);
  for (const auto& [other, part] : std::exchange(aside_, {})) {
    latest_[{other, {place.line}}] += std::min(part, time);
    time -= std::min(part, time);
  }
  latest_[{cause, place}] += time;
}

void ScriptTimes::reach(Line line, Cause earlier) {
  const std::lock_guard lock(mutex_);
  const Clock::time_point now = Clock::now();
  const bool is_long = now - last_ > kLongestRecording;
  add(is_long ? earlier : Cause::kRecording, {line, is_long}, now);
}

void ScriptTimes::charge(Cause cause, Line line) {
  const std::lock_guard lock(mutex_);
  add(cause, {line}, Clock::now());
}

void ScriptTimes::set_aside(Cause cause, Duration time) {
  const std::lock_guard lock(mutex_);
  aside_[cause] += time;
}

void ScriptTimes::end_step() {
  const std::lock_guard lock(mutex_);
  if (++latest_steps_ < kStepsOfSpell || last_ - latest_since_ < kTimeOfSpell) return;
  earlier_ = std::exchange(latest_, {});
  latest_since_ = last_;
  latest_steps_ = 0;
}

std::string ScriptTimes::explain(bool loads_on_nodes) const {
  Duration total{1};
  std::map<Cause, Duration> causes;
  std::map<Cause, std::map<Place, Duration>> lines;
  const std::lock_guard lock(mutex_);
  for (const Times* times : {&earlier_, &latest_}) {
    for (const auto& [key, time] : *times) {
      total += time;
      causes[key.first] += time;
      if (key.second.line.file != nullptr) lines[key.first][key.second] += time;
    }
  }
  auto percent = [&](Duration time) { return (100 * time + total / 2) / total; };
  std::vector<std::string> parts;
  std::string advice;
  for (const auto& [cause, time] : longest_first(causes)) {
    if (percent(time) < kLeastPercent) break;
    const Wording& wording = kWordings.at(static_cast<size_t>(cause));
    std::vector<std::string> places;
    for (const auto& [place, part] : longest_first(lines[cause])) {
      if (places.size() == kMostLines || (!places.empty() && percent(part) < kLeastPercent)) break;
      const std::string file = printable(std::filesystem::path(*place.line.file).filename().string());
      places.push_back(concat(percent(part), place.before ? "% before " : "% at ", file, ':', place.line.number));
    }
    parts.push_back(
        concat(wording.name, ' ', percent(time), '%', places.empty() ? "" : concat(" (", join(places, ", "), ')')));
    if (parts.size() > 1) continue;
    advice = wording.advice;
    if (cause == Cause::kInputs && !loads_on_nodes)
      advice += " With data.on_nodes: true, those workers run on the nodes.";
  }
  return concat("Its time goes to ", join(parts, ", "), ". ", advice);
}

}  // namespace meshwright
