#include "launch/supervise/pace.h"

#include <algorithm>
#include <cmath>

namespace meshwright {
namespace {

// A forecast can be off by nearly this factor although the figures are right.
constexpr double kTolerance = 1.5;
constexpr size_t kWindows = 3;
// A shorter run says more about overheads than about rates.
constexpr double kShortestRun = 0.02;
// Ranks also wait for each other's jitter, so a link is blamed only for an error of this part of the running time.
constexpr double kLeastLinkError = 0.25;
// Waiting that has all but vanished says only that the link is much faster.
constexpr double kMostLinkSpeedup = 16;

double distance(const Correction& correction) { return std::abs(std::log(correction.factor)); }
bool is_off(const Correction& correction) {
  return std::isfinite(correction.factor) && distance(correction) > std::log(kTolerance);
}

}  // namespace

void Correction::apply(Hardware& hardware) const {
  if (link != nullptr) {
    hardware.*link = (hardware.*link).scaled(factor);
    return;
  }
  for (const NamedRate& each : kRates) {
    if (each.rate != &Rates::peak_flops && each.rate != &Rates::offload_bytes) hardware.per_second.*each.rate *= factor;
  }
}

Pace::Forecast& Pace::Forecast::operator+=(const Forecast& other) {
  work += other.work;
  waiting_work += other.waiting_work;
  std::ranges::transform(traffic, other.traffic, traffic.begin(), std::plus());
  return *this;
}

std::optional<Correction> Pace::hear(const Message& message, const Hardware& hardware) {
  if (const auto* planned = message.as<wire::PlannedT>(); planned != nullptr && planned->predicted_work > 0) {
    OfPlan& plan = plans_[planned->plan] = {{planned->predicted_work, planned->predicted_waiting_work}};
    plan.forecast.traffic.at(planned->depends_on_network ? 1 : 0) = planned->predicted_traffic;
  }
  if (const auto* unload = message.as<wire::UnloadT>()) {
    for (const int plan : unload->plans) plans_.erase(plan);
  }
  const auto* done = message.as<wire::DoneT>();
  if (done == nullptr || !plans_.contains(done->plan)) return std::nullopt;
  OfPlan& plan = plans_[done->plan];
  // The first run also prepares kernels and touches new memory.
  if (message.rank() == 0) plan.counts = std::exchange(plan.has_run, true) && done->seconds >= kShortestRun;
  if (!plan.counts) return std::nullopt;
  Tally& tally = by_rank_[message.rank()];
  tally.forecast += plan.forecast;
  tally.computing_seconds += done->seconds - done->waiting_seconds;
  tally.waiting_seconds += done->waiting_seconds;
  if (message.rank() == 0) running_seconds_ += done->seconds;
  return running_seconds_ >= window_seconds_ ? end_window(hardware) : std::nullopt;
}

// The busiest rank waits for no other's computing, except as a pipeline fills and drains.
std::optional<Correction> Pace::judge(const Tally& busiest, const Hardware& hardware) {
  const Forecast& forecast = busiest.forecast;
  const double flops = hardware.per_second.matmul_flops;
  const Correction of_devices{forecast.work / flops / busiest.computing_seconds};
  if (is_off(of_devices)) return of_devices;
  const double near = forecast.traffic[0] / hardware.within_node.bytes_per_second;
  const double far = forecast.traffic[1] / hardware.between_nodes.bytes_per_second;
  const double on_link = std::max(near, far);
  const double error = busiest.waiting_seconds - forecast.waiting_work / flops - near - far;
  if (on_link <= 0 || std::abs(error) < kLeastLinkError * (busiest.computing_seconds + busiest.waiting_seconds))
    return std::nullopt;
  const Correction of_link{on_link / std::max(on_link + error, on_link / kMostLinkSpeedup),
                           far > near ? &Hardware::between_nodes : &Hardware::within_node};
  return is_off(of_link) ? std::optional(of_link) : std::nullopt;
}

std::optional<Correction> Pace::end_window(const Hardware& hardware) {
  running_seconds_ = 0;
  const std::map<int, Tally> tallies = std::exchange(by_rank_, {});
  auto slowness = [](const auto& entry) { return entry.second.computing_seconds / entry.second.forecast.work; };
  const std::optional<Correction> found = judge(std::ranges::max_element(tallies, {}, slowness)->second, hardware);
  auto agrees = [&](const Correction& earlier) {
    return found && earlier.link == found->link && (earlier.factor > 1) == (found->factor > 1);
  };
  if (!std::ranges::all_of(findings_, agrees)) findings_.clear();
  if (found) findings_.push_back(*found);
  if (findings_.size() < kWindows) return std::nullopt;
  return std::ranges::min(std::exchange(findings_, {}), {}, distance);
}

}  // namespace meshwright
