#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <string_view>
#include <vector>

#include "base/descriptor.h"

namespace boost::asio {
class io_context;
}

namespace meshwright {

// Heartbeats are sent, and silence is counted, in these. A process that has been suspended has counted only one, and
// so does not blame the others.
constexpr std::chrono::milliseconds kTick{200};
constexpr double seconds_of_ticks(int64_t ticks) { return static_cast<double>(ticks * kTick.count()) / 1000; }

// Its callback runs for as long as it is held.
using Subscription = std::shared_ptr<void>;

// Runs callbacks on the one thread that calls `run`. Only `post` and `stop` may be called from another.
class EventLoop {
 public:
  EventLoop();
  EventLoop(const EventLoop&) = delete;
  EventLoop& operator=(const EventLoop&) = delete;
  ~EventLoop();

  void post(std::function<void()> task);
  void stop();
  void run();
  // Returns whether `done` came true in time.
  bool run_until(const std::function<bool()>& done, std::chrono::milliseconds limit = std::chrono::milliseconds::max());
  // The period counts from the end of the last call.
  Subscription every(std::chrono::milliseconds period, std::function<void()> task);
  // Passes on what arrives on a pipe or socket, and at its end an empty text.
  Subscription read(Descriptor source, std::function<void(std::string_view)> take);
  // At most once for a loop.
  void on_signals(const std::vector<int>& numbers, std::function<void(int)> handler);

  boost::asio::io_context& context();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace meshwright
