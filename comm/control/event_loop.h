#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <vector>

namespace boost::asio {
class io_context;
}

namespace meshwright {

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
  // At most once for a loop.
  void on_signals(const std::vector<int>& numbers, std::function<void(int)> handler);

  boost::asio::io_context& context();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace meshwright
