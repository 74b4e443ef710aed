#pragma once

#include <deque>

#include "comm/control/worker_link.h"

namespace meshwright {

// The daemon's orders, in their order. During a run the worker may look at those that have come since.
class Inbox {
 public:
  explicit Inbox(const WorkerLink& link) : link_(link) {}

  // Waits for the next. Nothing once the daemon has gone.
  std::optional<Message> take(const WorkerLink::Allocate& allocate);
  // Receives what has come, as far as the waiting payloads stay within so many bytes.
  void read_ahead(size_t most_bytes);
  // Those that it has received, and that may be removed if they have no payload.
  std::deque<Message>& waiting() { return waiting_; }

 private:
  const WorkerLink& link_;
  std::deque<Message> waiting_;
  size_t waiting_bytes_ = 0;
  std::optional<WorkerLink::Head> begun_;  // It follows those.
};

}  // namespace meshwright
