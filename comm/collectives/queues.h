#pragma once

#include <functional>

#include "comm/collectives/route.h"
#include "comm/collectives/streams.h"

namespace meshwright {

// A rank's queues: one that computes, and one for each lane. A lane runs its transfers in order, and lanes run side by
// side. On a CPU the calling thread is the compute queue. On a GPU that is a stream, and no call waits for its work.
// One thread may use them, except where noted.
class Queues {
 public:
  struct Transfer {
    std::shared_ptr<const Route> route;
    Route::Memory memory;
    std::shared_ptr<void> owner;   // Of that memory. It is dropped once the compute queue may use the memory again.
    std::function<void()> on_end;  // Optional. Queues that know when it ends call it then, on any thread.
  };
  // Names a transfer by its lane, and by how many that lane has been given.
  using Receipt = std::pair<int, int64_t>;

  virtual ~Queues() = default;

  // How the routes that it is given should be made.
  virtual Route::Style style() const { return Route::Style::kExchanges; }
  // All ranks call it together, each with all its routes of one plan, before they submit any of them.
  virtual void connect(std::span<const std::shared_ptr<const Route>> /*routes*/) {}

  // The lanes of the sends between stages that are about to be submitted, in the order that the ranks agree on.
  virtual void expect_sends(std::span<const int> /*lanes*/) {}
  // It begins after the compute queue's work so far. Without `in_background`, maybe not until it is waited for.
  virtual Receipt submit(Transfer transfer, bool in_background) = 0;
  // The compute queue goes on only once the transfer has ended.
  virtual void wait(Receipt receipt) = 0;
  virtual void drain() = 0;

  // For work on the compute queue.
  virtual Mover& mover() = 0;
  // The compute queue's work so far. Null where that has always finished.
  virtual Mark mark() { return nullptr; }
  // Throws if a transfer has failed, which makes all results since then worthless. Any thread may call it.
  virtual void check() const {}
};

}  // namespace meshwright
