#include "comm/control/event_loop.h"

#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/signal_set.hpp>

namespace meshwright {

namespace asio = boost::asio;

struct EventLoop::State {
  asio::io_context context;
  asio::executor_work_guard<asio::io_context::executor_type> busy = asio::make_work_guard(context);
  std::unique_ptr<asio::signal_set> signals;
  std::function<void(int)> on_signal;

  void await_signal() {
    signals->async_wait([this](boost::system::error_code error, int number) {
      if (error) return;
      await_signal();
      on_signal(number);
    });
  }
};

EventLoop::EventLoop() : state_(std::make_unique<State>()) {}
EventLoop::~EventLoop() = default;

void EventLoop::post(std::function<void()> task) { asio::post(state_->context, std::move(task)); }
void EventLoop::stop() { state_->context.stop(); }
void EventLoop::run() { state_->context.run(); }
asio::io_context& EventLoop::context() { return state_->context; }

bool EventLoop::run_until(const std::function<bool()>& done, std::chrono::milliseconds limit) {
  using std::chrono::milliseconds;
  const auto start = std::chrono::steady_clock::now();
  while (!done()) {
    const auto left = limit - std::chrono::duration_cast<milliseconds>(std::chrono::steady_clock::now() - start);
    if (left <= milliseconds(0) || state_->context.stopped()) return false;
    state_->context.run_one_for(std::min<milliseconds>(left, std::chrono::hours(1)));
  }
  return true;
}

void EventLoop::on_signals(const std::vector<int>& numbers, std::function<void(int)> handler) {
  state_->signals = std::make_unique<asio::signal_set>(state_->context);
  for (const int number : numbers) state_->signals->add(number);
  state_->on_signal = std::move(handler);
  state_->await_signal();
}

}  // namespace meshwright
