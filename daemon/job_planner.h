#pragma once

#include <future>

#include "base/event_loop.h"
#include "base/task_thread.h"
#include "daemon/planning_service.h"

namespace meshwright {

// Takes a script's questions to the planning thread, and their answers back. It outlives the job's workers, so a job
// that has recovered on the same nodes goes on with the very plans that it would have had.
class JobPlanner : public std::enable_shared_from_this<JobPlanner> {
 public:
  struct Outlets {
    std::function<void(Message)> launcher;
    std::function<void(Message)> script;
    std::function<void(Message)> worker;  // Empty for a described cluster.
  };

  JobPlanner(EventLoop& loop, TaskThread& thread, const PlanningService::Options& options, Outlets outlets)
      : loop_(loop), thread_(thread), options_(options), outlets_(std::move(outlets)) {}

  void use_hardware(const Hardware& hardware);
  void ask(Message request);
  void take(const wire::ScratchMeasuredT& measured);
  // The last script's connection has gone with the workers, and whatever they were asked is asked again.
  void note_new_workers();

 private:
  PlanningService::AskWorker way_to_worker();
  void plan(Message request);
  void deliver();

  EventLoop& loop_;
  TaskThread& thread_;
  PlanningService::Options options_;
  Outlets outlets_;
  std::shared_ptr<PlanningService> service_;  // Null until the hardware is known.
  std::optional<Message> first_request_;      // Which waits for that.
  std::optional<Message> measuring_order_;
  std::shared_ptr<std::promise<wire::ScratchMeasuredT>> measured_;  // The planning thread waits for it, or for its end.
  int64_t serial_ = -1;                                             // Of the latest question.
  std::shared_ptr<PlanningService::Answer> answer_;                 // To that.
  bool wanted_ = false;                                             // The present connection has asked it.
};

}  // namespace meshwright
