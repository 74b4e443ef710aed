#include "base/event_loop.h"

#include <array>
#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/posix/stream_descriptor.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/signal_set.hpp>
#include <boost/asio/steady_timer.hpp>

namespace meshwright {

namespace asio = boost::asio;

namespace {

// Each is kept alive by its pending operation, so that its callback may drop the subscription.
struct Ticker : std::enable_shared_from_this<Ticker> {
  Ticker(asio::io_context& io, std::chrono::milliseconds every, std::function<void()> call)
      : source(io), period(every), task(std::move(call)) {}

  void next() {
    source.expires_after(period);
    source.async_wait([self = shared_from_this()](boost::system::error_code) {
      if (self->active) self->task();
      if (self->active) self->next();
    });
  }
  void stop() { source.cancel(); }

  asio::steady_timer source;
  std::chrono::milliseconds period;
  std::function<void()> task;
  bool active = true;
};

struct Reader : std::enable_shared_from_this<Reader> {
  Reader(asio::io_context& io, Descriptor from, std::function<void(std::string_view)> call)
      : source(io, from.release()), take(std::move(call)) {}

  void next() {
    source.async_read_some(asio::buffer(text), [self = shared_from_this()](boost::system::error_code, size_t size) {
      if (self->active) self->take({self->text.data(), size});
      if (self->active && size > 0) self->next();
    });
  }
  void stop() {
    boost::system::error_code ignored;
    source.close(ignored);
  }

  asio::posix::stream_descriptor source;
  std::function<void(std::string_view)> take;
  std::array<char, 4096> text{};
  bool active = true;
};

template <class Source>
Subscription subscribe(std::shared_ptr<Source> source) {
  source->next();
  return {source.get(), [source](Source*) {
            source->active = false;
            source->stop();
          }};
}

}  // namespace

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

Subscription EventLoop::every(std::chrono::milliseconds period, std::function<void()> task) {
  return subscribe(std::make_shared<Ticker>(state_->context, period, std::move(task)));
}

Subscription EventLoop::read(Descriptor source, std::function<void(std::string_view)> take) {
  return subscribe(std::make_shared<Reader>(state_->context, std::move(source), std::move(take)));
}

void EventLoop::on_signals(const std::vector<int>& numbers, std::function<void(int)> handler) {
  state_->signals = std::make_unique<asio::signal_set>(state_->context);
  for (const int number : numbers) state_->signals->add(number);
  state_->on_signal = std::move(handler);
  state_->await_signal();
}

}  // namespace meshwright
