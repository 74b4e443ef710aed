#pragma once

#include <map>

#include "shim/recorder/cut.h"

namespace meshwright {

// Runs cuts on the job. A segment's graph is built and sent only the first time that it is seen.
class Runner {
 public:
  explicit Runner(Ticket ticket) : ticket_(std::move(ticket)) {}

  // Returns without waiting for the workers, with the cut's outputs and kept inputs resident.
  void run(Cut cut);
  // Connects on first use, so that a process which never needs a result never claims the job.
  Session& session();
  void synchronize();

 private:
  struct Known {
    int64_t id = 0;
    std::map<std::vector<Layout>, PlanInfo> plans;  // By the layouts in which the inputs lie.
  };

  const PlanInfo& plan_for(Cut& cut);

  Ticket ticket_;
  std::shared_ptr<Session> session_;
  std::map<Segment, Known> segments_;
  std::optional<std::string> failure_;  // A cut that did not run has left values that can never be computed.
};

}  // namespace meshwright
