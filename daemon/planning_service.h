#pragma once

#include "comm/control/message.h"
#include "configs/settings.h"
#include "planner/planner.h"

namespace meshwright {

// Answers one job's questions to the planner, on the lead node. One thread at a time may use it.
class PlanningService {
 public:
  struct Answer {
    std::vector<Message> loads;         // For each stage of each new plan.
    std::vector<Message> for_launcher;  // A Planned for each new plan, an Unload, a page, or dumps.
    Message for_script;
  };

  // Sends a MeasureScratch to a worker, and waits for its answer.
  using AskWorker = std::function<wire::ScratchMeasuredT(Message)>;

  struct Options {
    Settings settings;
    Capabilities capabilities;
    int first_plan = 0;
    bool frees_stages = false;
    bool has_op_libraries = false;
  };

  // `ask_worker` is empty for a described cluster.
  PlanningService(const Hardware& hardware, const Options& options, AskWorker ask_worker);

  static bool takes(const Message& message);
  Answer answer(const Message& request);

 private:
  Message reply_to(const Message& request);
  Graph read_graph(const Blob& bytes) const;
  Message ready(const Planned* planned) const;

  Planner planner_;
  Options options_;
  std::vector<Message> dumps_;  // For the next answer.
};

}  // namespace meshwright
