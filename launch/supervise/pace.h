#pragma once

#include <map>
#include <optional>

#include "comm/control/message.h"
#include "ir/hardware.h"

namespace meshwright {

// By how much the devices, or one link, are faster than the cluster's figures say.
struct Correction {
  double factor = 1;
  Link Hardware::*link = nullptr;  // Null for the devices.

  void apply(Hardware& hardware) const;
};

// Finds that the cluster's figures are far off, by comparing real runs with their forecasts.
class Pace {
 public:
  // They must be so in several windows in a row, each with so many seconds of running.
  explicit Pace(double window_seconds) : window_seconds_(window_seconds) {}

  // Ignores the kinds that are none of its business.
  std::optional<Correction> hear(const Message& message, const Hardware& hardware);

 private:
  // As in wire::Planned.
  struct Forecast {
    double work = 0;
    double waiting_work = 0;
    std::array<double, 2> traffic{};  // Within nodes, and between them.

    Forecast& operator+=(const Forecast& other);
  };
  struct OfPlan {
    Forecast forecast;
    bool has_run = false;
    bool counts = false;
  };
  struct Tally {
    Forecast forecast;
    double computing_seconds = 0;
    double waiting_seconds = 0;
  };

  static std::optional<Correction> judge(const Tally& busiest, const Hardware& hardware);
  std::optional<Correction> end_window(const Hardware& hardware);

  double window_seconds_;
  double running_seconds_ = 0;  // Of the first rank, in this window.
  std::map<int, OfPlan> plans_;
  std::map<int, Tally> by_rank_;
  std::vector<Correction> findings_;  // Of the latest windows, which all blame one thing, to one side.
};

}  // namespace meshwright
