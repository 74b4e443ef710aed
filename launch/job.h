#pragma once

#include <deque>

#include "comm/control/channel.h"
#include "launch/calibration.h"
#include "launch/crew.h"
#include "launch/launch.h"
#include "launch/ledger.h"
#include "launch/ticket.h"

namespace meshwright {

// Owns a job on its nodes, which end it when these connections close. Its event loop must keep running, as the
// workers' start-up passes through here.
class Job {
 public:
  struct Problem {
    std::string text;
    bool in_op = false;  // The script hears of it too, and can name the line.
  };

  // Returns once every node has started its workers, which then take a moment to become ready.
  Job(EventLoop& loop, const LaunchRequest& request, const std::vector<Endpoint>& nodes,
      const std::filesystem::path& secret_file, Ledger& ledger);

  const Ticket& ticket() const { return ticket_; }
  // The nodes whose workers have not yet joined the others.
  std::vector<Endpoint> unready_nodes() const;
  // Any one of them means that the job has failed.
  const std::vector<Problem>& problems() const { return problems_; }
  // Stops the workers, and hears what the nodes still had to say.
  void end();

 private:
  struct Node {
    OwnedChannel channel;
    std::optional<wire::WelcomeT> facts;
    std::deque<Blob> fences;
    bool started = false;
    bool ready = false;
    bool ended = false;
  };

  void await(bool (*done)(const Node&), const char* what);
  void choose_crew(const LaunchRequest& request);
  wire::StartJobT describe(const LaunchRequest& request, size_t node) const;
  int64_t ranks_beside(const Node& node) const;
  void receive(size_t node, Message message);
  void finish_fence();
  void measure();
  void take_measurement(const Node& node, int rank, const wire::MeasuredT& measured);

  EventLoop& loop_;
  Ledger& ledger_;
  Ticket ticket_;
  std::vector<Node> nodes_;
  Crew crew_;
  std::vector<Problem> problems_;
  std::optional<Calibration> calibration_;
  std::chrono::steady_clock::time_point measuring_since_;
  bool ending_ = false;
};

}  // namespace meshwright
