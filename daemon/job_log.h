#pragma once

#include <string>

namespace meshwright {

// The end of what has happened to a job on this node, and of what its workers have printed.
class JobLog {
 public:
  static constexpr size_t kMostBytes = size_t{64} << 10;

  explicit JobLog(std::string job) : job_(std::move(job)) {}

  // Both also reach the daemon's own output.
  void note(const std::string& event);
  void relay(std::string_view output);
  const std::string& text() const { return text_; }

 private:
  void append(std::string_view text);

  std::string job_;
  std::string text_;
};

}  // namespace meshwright
