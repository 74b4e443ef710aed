#include "launch/report/trace_file.h"

#include <chrono>
#include <cstring>
#include <iomanip>
#include <nlohmann/json.hpp>

namespace meshwright {
namespace {

std::string json_string(const std::string& text) {
  return nlohmann::json(text).dump(-1, ' ', true, nlohmann::json::error_handler_t::replace);
}

std::string track_name(int track) {
  const int lane = track - 1;
  if (lane < 0) return "compute";
  constexpr std::array<const char*, Boxing::kFirstSendLane> kLanes = {"activations", "weights and gradients",
                                                                      "fetching", "offloading"};
  if (lane < Boxing::kFirstSendLane) return kLanes.at(lane);
  return concat("send ", lane - Boxing::kFirstSendLane, " between stages");
}

}  // namespace

TraceFile::TraceFile(const std::filesystem::path& file, JobReport& job_report)
    : file_(file),
      job_report_(job_report),
      out_(file),
      epoch_(std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count()) {
  out_ << R"({"displayTimeUnit":"ms","traceEvents":[)" << std::fixed << std::setprecision(3) << std::flush;
  if (!out_) fail("cannot write the trace ", file.string(), ": ", std::strerror(errno));
}

TraceFile::~TraceFile() {
  if (!(out_ << "\n]}" << std::endl))
    job_report_.notice(concat("the trace ", file_.string(), " could not be written whole."));
}

std::ostream& TraceFile::event(const char* phase, int rank, int track, const std::string& name) {
  // Perfetto gives process 0 and thread 0 to the idle task, and takes thread numbers to be unique in a trace.
  constexpr int64_t kTracksOfARank = 4096;
  return out_ << std::exchange(separator_, ",\n") << R"({"ph":")" << phase << R"(","pid":)" << rank + 1 << R"(,"tid":)"
              << (rank + 1) * kTracksOfARank + track << R"(,"name":)" << name;
}

void TraceFile::name_track(int rank, int track) {
  if (!tracks_.emplace(rank, track).second) return;
  if (track == 0) event("M", rank, 0, R"("process_name")") << R"(,"args":{"name":"rank )" << rank << R"("}})";
  event("M", rank, track, R"("thread_name")") << R"(,"args":{"name":)" << json_string(track_name(track)) << "}}";
}

void TraceFile::hear(const Message& message) {
  const auto* spans = message.as<wire::SpansT>();
  if (spans == nullptr) return;
  std::vector<std::string> names;
  for (const std::string& name : spans->names) names.push_back(json_string(name));
  for (const wire::Span& span : spans->spans) {
    name_track(message.rank(), span.track());
    const char* category =
        span.track() > 0 ? "communication" : (span.doing() == wire::Doing::Waiting ? "wait" : "compute");
    // In whole nanoseconds, so that a span ends exactly where the next begins.
    auto at = [&](double seconds) { return std::round((spans->epoch - epoch_ + seconds) * 1e9) / 1e3; };
    event("X", message.rank(), span.track(), names.at(span.name()))
        << R"(,"cat":")" << category << R"(","ts":)" << at(span.start()) << R"(,"dur":)"
        << at(span.start() + span.seconds()) - at(span.start()) << R"(,"args":{"run":)" << spans->run << "}}";
  }
  if (spans->last) job_report_.notice("the trace is full, and leaves out the rest of the job.");
}

}  // namespace meshwright
