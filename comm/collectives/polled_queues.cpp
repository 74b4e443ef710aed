#include "comm/collectives/polled_queues.h"

#include <chrono>
#include <utility>

namespace meshwright {
namespace {

constexpr std::chrono::milliseconds kBetweenBursts{2};
// A wait polls constantly, until it is clear that the peer is far behind.
constexpr std::chrono::milliseconds kEagerPolling{200};
constexpr std::chrono::microseconds kNap{50};

}  // namespace

PolledQueues::PolledQueues(Transport& transport)
    : transport_(transport), thread_([this](const std::stop_token& stop) { serve(stop); }) {}

Queues::Receipt PolledQueues::submit(Transfer transfer, bool in_background) {
  const int lane = transfer.route->lane();
  {
    const std::lock_guard lock(inbox_mutex_);
    inbox_.emplace_back(lane, std::move(transfer));
    woken_ = woken_ || in_background;
  }
  if (in_background) wake_.notify_one();
  return {lane, ++submitted_[lane]};
}

void PolledQueues::wait(Receipt receipt) {
  const std::lock_guard lock(progress_mutex_);
  const auto start = std::chrono::steady_clock::now();
  for (progress(); lanes_[receipt.first].finished < receipt.second; progress()) {
    if (std::chrono::steady_clock::now() - start < kEagerPolling) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(kNap);
    }
  }
}

void PolledQueues::drain() {
  for (const auto& last : submitted_) wait(last);
}

void PolledQueues::set_arena(std::span<std::byte> arena) {
  const std::lock_guard lock(progress_mutex_);
  if (arena.data() != arena_.data() || arena.size() != arena_.size()) transport_.set_arena(arena_ = arena);
}

void PolledQueues::serve(const std::stop_token& stop) {
  for (bool busy = false; !stop.stop_requested();) {
    {
      std::unique_lock lock(inbox_mutex_);
      auto woken = [this] { return std::exchange(woken_, false); };
      if (busy) {
        wake_.wait_for(lock, stop, kBetweenBursts, woken);
      } else {
        wake_.wait(lock, stop, woken);
      }
    }
    const std::lock_guard lock(progress_mutex_);
    try {
      progress();
    } catch (...) {
      failure_ = std::current_exception();
      return;
    }
    busy = !busy_.empty();
  }
}

void PolledQueues::progress() {
  if (failure_) std::rethrow_exception(failure_);
  {
    const std::lock_guard lock(inbox_mutex_);
    for (auto& [id, transfer] : std::exchange(inbox_, {})) {
      if (lanes_[id].transfers.empty()) busy_.push_back(id);
      lanes_[id].transfers.push_back(std::move(transfer));
    }
  }
  std::erase_if(busy_, [&](int id) {
    Lane& lane = lanes_[id];
    while (!lane.transfers.empty()) {
      const Transfer& first = lane.transfers.front();
      if (!lane.exchange) {
        const Route::Batch batch = first.route->begin(lane.phase, first.memory, mover_);
        if (!batch.empty()) lane.exchange = transport_.begin(id, batch.sends, batch.receives);
      }
      if (lane.exchange && !lane.exchange->poll()) return false;
      lane.exchange.reset();
      first.route->end(lane.phase, first.memory, mover_);
      if (++lane.phase < Route::kPhases) continue;
      lane.phase = 0;
      if (first.on_end) first.on_end();
      lane.transfers.pop_front();
      ++lane.finished;
    }
    return true;
  });
}

}  // namespace meshwright
