#pragma once

#include <deque>
#include <filesystem>
#include <iosfwd>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "comm/control/message.h"

namespace meshwright {

// Keeps what the nodes say of a job, for the report, and tells the user at once of what slows it down.
class Ledger {
 public:
  Ledger(std::ostream& notices, bool show_plans) : out_(notices), show_plans_(show_plans) {}

  void note_workers(const char* device, const char* transport) {
    device_ = device;
    transport_ = transport;
  }
  void add_rank(int rank, const std::string& node, int pid);
  // Takes Planned, Unload, Done and HostOp. Returns false for any other message.
  bool record(const Message& message);
  void note_calibration(double seconds) { calibration_seconds_ = seconds; }
  // Says it once.
  void notice(const std::string& text);
  void write_report(const std::filesystem::path& file) const;

 private:
  using Counts = std::map<std::string, int64_t>;
  struct RankEntry {
    std::string node;
    int pid = 0;
    wire::DoneT latest;
  };
  struct PlanEntry {
    wire::PlannedT facts;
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
  std::map<int, RankEntry> ranks_;
  std::map<int, PlanEntry> plans_;
  std::deque<int> unloaded_;  // Those of them that no longer run, oldest first.
  Totals unlisted_totals_;
  int64_t unlisted_plans_ = 0;
  Counts host_ops_;
  double calibration_seconds_ = 0;
  std::set<std::string> said_;
};

}  // namespace meshwright
