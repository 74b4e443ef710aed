#pragma once

#include <map>
#include <optional>

#include "comm/control/message.h"
#include "ir/hardware.h"

namespace meshwright {

// Finds that the devices compute much faster or slower than their measured rates say, by comparing real runs with their
// forecasts.
class Pace {
 public:
  // They must do so in several windows in a row, each with so many seconds of running.
  explicit Pace(double window_seconds) : window_seconds_(window_seconds) {}

  // Gives the factor by which the rates should be multiplied. Ignores the kinds that are none of its business.
  std::optional<double> hear(const Message& message, const Rates& rates);

 private:
  struct Forecast {
    double work = 0;
    bool has_run = false;
    bool counts = false;
  };
  struct Tally {
    double work = 0;
    double seconds = 0;
  };

  std::optional<double> end_window(const Rates& rates);

  double window_seconds_;
  double running_seconds_ = 0;         // Of the first rank, in this window.
  std::map<int, Forecast> forecasts_;  // By plan.
  std::map<int, Tally> by_rank_;
  std::vector<double> factors_;  // Of the latest windows, which are all off to one side.
};

Rates scaled(Rates rates, double factor);

}  // namespace meshwright
