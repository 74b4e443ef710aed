#pragma once

#include "launch/provision/comebacks.h"
#include "launch/provision/worker_spec.h"
#include "launch/report/job_report.h"
#include "launch/supervise/attempt.h"
#include "launch/supervise/launch.h"
#include "launch/supervise/pace.h"
#include "launch/supervise/script_link.h"
#include "launch/supervise/slow_nodes.h"
#include "launch/supervise/stall_watch.h"

namespace meshwright {

// Owns a job on its nodes, which end it when these connections close or fall silent. Its event loop must keep running.
// It alone decides whether a failure ends the job, or only its present workers.
class Job {
 public:
  struct Problem {
    std::string text;
    bool in_op = false;  // The script hears of it too, and can name the line.
  };
  using Overhear = std::function<void(const Message&)>;

  // Returns once every node has started its workers, which then take a moment to become ready.
  Job(EventLoop& loop, const LaunchRequest& request, Daemons& daemons, JobReport& job_report, Overhear overhear);
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;

  const Ticket& ticket() const { return ticket_; }
  int devices_per_node() const { return worker_spec_.devices_per_node; }
  bool is_ready() const { return attempt_ && attempt_->unready_nodes().empty(); }
  // Any one of them means that the job has failed.
  const std::vector<Problem>& problems() const { return problems_; }
  bool spares_script() const { return spares_script_; }
  void tell_script(Message message) { link_.tell(std::move(message)); }
  bool needs_recovery() const { return setback_ && problems_.empty(); }
  // Replaces the workers, running the loop meanwhile. The script then brings them up to date.
  void recover(const NodeConnections::Abandon& abandon);
  // Stops the workers, and hears what the nodes still had to say. A second call does nothing.
  void end(bool script_failed);

 private:
  using Clock = std::chrono::steady_clock;
  struct Setback {
    int node = -1;  // If one is to blame.
    std::string text;
    bool suspects_links = false;
    bool only_an_op = false;  // Nothing is wrong with the cluster.
    bool is_planned = false;  // Other nodes would serve better.
  };

  void choose_worker_spec();
  void write_ticket(bool has_local_daemons);
  void write_file(const char* what, const std::filesystem::path& file, std::string_view text);
  wire::StartJobT describe(const Roster& roster, size_t place) const;
  Attempt::Cluster cluster_of(const Roster& roster) const;
  void start_workers(const NodeConnections::Abandon& abandon);
  void shed_unreachable(const NodeConnections::Abandon& abandon);
  void relax_pins(int ranks);
  void from_node(int node, Message message);
  void lose_node(int node, const std::string& text);
  void take_back(int place, int node);
  void note_slow(const SlowNodes::Finding& finding);
  void correct_figures(const Correction& correction);
  std::vector<int> lineup() const;
  // Right after a snapshot, when it costs the least.
  void improve_lineup();
  void from_script(const Message& message);
  void tick();
  void note_failed_op(wire::FailureT failure);
  void note_setback(Setback setback);
  void note_problem(Problem problem);

  JobConfig config_;
  const LaunchRequest& request_;
  JobReport& job_report_;
  Overhear overhear_;
  Secret key_ = Secret::random(random_hex(6));
  NodeConnections connections_;
  ScriptLink link_;
  Ticket ticket_;
  WorkerSpec worker_spec_;
  std::vector<wire::ReserveT> reservations_;  // By place in cluster.nodes.
  std::vector<int> places_;                   // By node.
  Comebacks comebacks_;
  std::set<int> slow_;
  std::optional<SlowNodes> slow_nodes_;
  Roster first_roster_;
  Roster roster_;
  std::optional<Hardware> hardware_;
  std::optional<Calibration> calibration_;  // If those figures were measured.
  Pace pace_{config_.recovery.timeout};
  std::optional<Attempt> attempt_;  // None while the workers are being replaced.
  StallWatch stall_watch_;
  int64_t starting_ticks_ = 0;
  std::optional<int64_t> first_start_ticks_;
  std::optional<Setback> setback_;
  int restarts_in_a_row_ = 0;
  std::vector<Problem> problems_;
  std::optional<std::string> failed_op_;  // Until the script has gone back to before it.
  bool spares_script_ = false;
  bool ending_ = false;
  Subscription ticks_;
};

}  // namespace meshwright
