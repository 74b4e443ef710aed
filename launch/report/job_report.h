#pragma once

#include <chrono>
#include <deque>
#include <filesystem>
#include <iosfwd>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "comm/control/metrics.h"

namespace meshwright {

// Keeps what the nodes say of a job, for the report, and tells the user at once of what slows it down.
class JobReport {
 public:
  struct Worker {
    std::string node;
    int pid = 0;
  };

  JobReport(std::ostream& notices, bool show_plans) : out_(notices), show_plans_(show_plans) {}

  void note_workers(const char* device, const char* transport) {
    device_ = device;
    transport_ = transport;
  }
  // By rank. Each carries on the totals of the worker that had its device.
  void note_attempt(const std::vector<Worker>& workers);
  // Ignores the kinds that are none of its business.
  void record(const Message& message);
  int ranks() const { return static_cast<int>(ranks_.size()); }
  std::vector<RankTotals> totals() const;
  // Measured or predicted.
  double longest_run_seconds() const { return longest_run_; }

  // Recoveries that overlap end together. The node is empty if none is to blame.
  void begin_recovery(const std::string& node, const std::string& cause);
  // A node that the recovery has had to do without.
  void note_loss(const std::string& node, const std::string& cause);
  void note_restored();
  void end_recovery();

  void note_calibration(double seconds) { calibration_seconds_ = seconds; }
  // Says it once.
  void notice(const std::string& text);
  void publish(Metrics& metrics) const;
  void write_report(const std::filesystem::path& file) const;

 private:
  using Counts = std::map<std::string, int64_t>;
  struct RankEntry {
    Worker worker;
    RankTotals totals;
  };
  struct Recovery {
    std::string node;
    std::string cause;
    std::chrono::steady_clock::time_point start;
    double restore_seconds = 0;
    std::optional<double> seconds;

    double age() const { return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count(); }
  };
  struct Snapshots {
    int64_t count = 0;
    double seconds = 0;
    int64_t bytes = 0;
    int64_t most_journal_bytes = 0;
  };
  struct PlanEntry {
    wire::PlannedT facts;
    int64_t move_peak_bytes = 0;  // While its inputs were moved.
    int64_t runs = 0;
    double first_seconds = 0;
    double later_seconds = 0;
  };

  // What the report sums over all plans.
  struct Totals {
    int64_t searches = 0;
    int64_t moves = 0;
    Counts unsplit_ops;

    void add(const PlanEntry& plan);
  };

  void record_unload(const wire::UnloadT& unload);
  void record_plan(const wire::PlannedT& planned);
  void record_run(const wire::DoneT& done);

  std::ostream& out_;
  bool show_plans_;
  std::string device_;
  std::string transport_;
  std::vector<RankEntry> ranks_;
  std::vector<Recovery> recoveries_;
  Snapshots snapshots_;
  wire::TrafficT script_traffic_;
  double longest_run_ = 0;
  std::map<int, PlanEntry> plans_;
  std::deque<int> unloaded_;  // Those of them that no longer run, oldest first.
  Totals unlisted_totals_;
  int64_t unlisted_plans_ = 0;
  Counts host_ops_;
  double calibration_seconds_ = 0;
  std::set<std::string> said_;
};

}  // namespace meshwright
