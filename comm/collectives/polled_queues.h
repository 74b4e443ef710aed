#pragma once

#include <condition_variable>
#include <deque>
#include <exception>
#include <map>
#include <mutex>
#include <thread>

#include "comm/collectives/queues.h"

namespace meshwright {

// The queues of a CPU worker.
//
// A transport makes progress only inside its calls. While the rank waits, the waiting thread makes those calls. While
// it computes, a thread of this class makes them in rare bursts, as constant polling would take the core from it.
class PolledQueues final : public Queues {
 public:
  explicit PolledQueues(Transport& transport);

  Receipt submit(Transfer transfer, bool in_background) override;
  void wait(Receipt receipt) override;
  void drain() override;
  Mover& mover() override { return mover_; }
  // As for the transport, which hears only of changes.
  void set_arena(std::span<std::byte> arena);

 private:
  struct Lane {
    std::deque<Transfer> transfers;
    int64_t finished = 0;
    // Of the first transfer.
    int phase = 0;
    std::unique_ptr<Exchange> exchange;
  };

  void serve(const std::stop_token& stop);
  void progress();

  Transport& transport_;
  HostMover mover_;
  std::map<int, int64_t> submitted_;

  std::mutex inbox_mutex_;
  std::condition_variable_any wake_;
  std::vector<std::pair<int, Transfer>> inbox_;
  bool woken_ = false;

  std::mutex progress_mutex_;  // Guards the transport, and what follows.
  std::map<int, Lane> lanes_;
  std::vector<int> busy_;
  std::exception_ptr failure_;
  std::span<std::byte> arena_;

  std::jthread thread_;
};

}  // namespace meshwright
