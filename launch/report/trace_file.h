#pragma once

#include <filesystem>
#include <fstream>
#include <set>

#include "launch/report/job_report.h"

namespace meshwright {

// Writes the workers' spans as they come, in the JSON trace format that Perfetto opens: a process for each rank, with a
// thread for its compute queue and one for each lane.
class TraceFile {
 public:
  // Throws if the file cannot be written.
  TraceFile(const std::filesystem::path& file, JobReport& job_report);
  TraceFile(const TraceFile&) = delete;
  TraceFile& operator=(const TraceFile&) = delete;
  ~TraceFile();

  void hear(const Message& message);

 private:
  std::ostream& event(const char* phase, int rank, int track, const std::string& name);
  void name_track(int rank, int track);

  std::filesystem::path file_;
  JobReport& job_report_;
  std::ofstream out_;
  const char* separator_ = "\n";
  double epoch_;
  std::set<std::pair<int, int>> tracks_;
};

}  // namespace meshwright
