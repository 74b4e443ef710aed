#include "daemon/job_log.h"

#include <spdlog/spdlog.h>

#include <iomanip>

#include "base/error.h"

namespace meshwright {

void JobLog::note(const std::string& event) {
  spdlog::info("job {}: {}", job_, event);
  const std::time_t now = std::time(nullptr);
  std::tm parts{};
  append(concat(std::put_time(gmtime_r(&now, &parts), "%FT%TZ "), event, '\n'));
}

void JobLog::relay(std::string_view output) {
  std::fwrite(output.data(), 1, output.size(), stderr);
  append(output);
}

void JobLog::append(std::string_view text) {
  text_ += text;
  if (text_.size() > kMostBytes) text_.erase(0, text_.size() - kMostBytes);
}

}  // namespace meshwright
