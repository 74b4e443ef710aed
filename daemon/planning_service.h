#pragma once

#include <map>

#include "comm/control/message.h"
#include "planner/planner.h"

namespace meshwright {

// Answers one job's plan requests, on the lead node. One thread at a time may use it.
class PlanningService {
 public:
  struct Answer {
    std::vector<Message> programs;  // A Load for each rank.
    Message ready;                  // For the script.
    Message planned;                // For the launcher.
  };

  explicit PlanningService(const wire::StartJobT& job);

  Answer answer(const Message& request);

 private:
  Hardware hardware_;
  Pins pins_;
  std::map<int64_t, SegmentPlanner> segments_;
  int plans_ = 0;
};

}  // namespace meshwright
