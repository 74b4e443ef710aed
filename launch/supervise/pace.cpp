#include "launch/supervise/pace.h"

#include <algorithm>
#include <cmath>

namespace meshwright {
namespace {

// A forecast can be off by nearly this factor although the rates are right.
constexpr double kTolerance = 1.5;
constexpr size_t kWindows = 3;
// A shorter run says more about overheads than about rates.
constexpr double kShortestRun = 0.02;

}  // namespace

std::optional<double> Pace::hear(const Message& message, const Rates& rates) {
  if (const auto* planned = message.as<wire::PlannedT>(); planned != nullptr && planned->predicted_work > 0)
    forecasts_[planned->plan] = {planned->predicted_work};
  if (const auto* unload = message.as<wire::UnloadT>()) {
    for (const int plan : unload->plans) forecasts_.erase(plan);
  }
  const auto* done = message.as<wire::DoneT>();
  if (done == nullptr || !forecasts_.contains(done->plan)) return std::nullopt;
  Forecast& forecast = forecasts_[done->plan];
  // The first run also prepares kernels and touches new memory.
  if (message.rank() == 0) forecast.counts = std::exchange(forecast.has_run, true) && done->seconds >= kShortestRun;
  if (!forecast.counts) return std::nullopt;
  Tally& tally = by_rank_[message.rank()];
  tally.work += forecast.work;
  tally.seconds += done->seconds - done->waiting_seconds;
  if (message.rank() == 0) running_seconds_ += done->seconds;
  return running_seconds_ >= window_seconds_ ? end_window(rates) : std::nullopt;
}

std::optional<double> Pace::end_window(const Rates& rates) {
  running_seconds_ = 0;
  double slowest = 0;
  for (const auto& [rank, tally] : std::exchange(by_rank_, {})) slowest = std::max(slowest, tally.seconds / tally.work);
  const double factor = 1 / (slowest * rates.matmul_flops);
  auto distance = [](double each) { return std::abs(std::log(each)); };
  const bool is_off = std::isfinite(factor) && distance(factor) > distance(kTolerance);
  if (!is_off || (!factors_.empty() && (factors_[0] > 1) != (factor > 1))) factors_.clear();
  if (is_off) factors_.push_back(factor);
  if (factors_.size() < kWindows) return std::nullopt;
  return std::ranges::min(std::exchange(factors_, {}), {}, distance);
}

Rates scaled(Rates rates, double factor) {
  for (const NamedRate& each : kRates) {
    if (each.rate != &Rates::peak_flops && each.rate != &Rates::offload_bytes) rates.*each.rate *= factor;
  }
  return rates;
}

}  // namespace meshwright
