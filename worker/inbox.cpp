#include "worker/inbox.h"

#include <algorithm>

namespace meshwright {
namespace {

constexpr size_t kMostWaiting = 1024;

}  // namespace

std::optional<Message> Inbox::take(const WorkerLink::Allocate& allocate) {
  if (waiting_.empty() && !begun_) return link_.receive(allocate);
  if (waiting_.empty()) {
    auto [message, size] = *std::exchange(begun_, std::nullopt);
    message.payload = allocate(message, size);
    return link_.receive_payload(message.payload.bytes) ? std::optional(std::move(message)) : std::nullopt;
  }
  Message message = std::move(waiting_.front());
  waiting_.pop_front();
  const Blob early = std::exchange(message.payload, allocate(message, message.payload.bytes.size()));
  std::ranges::copy(early.bytes, message.payload.bytes.begin());
  waiting_bytes_ -= early.bytes.size();
  return message;
}

// That the daemon has gone is left for `take` to find.
void Inbox::read_ahead(size_t most_bytes) {
  while (waiting_.size() < kMostWaiting) {
    if (!begun_ && link_.has_input()) begun_ = link_.receive_head();
    if (!begun_ || (begun_->payload_size > 0 && waiting_bytes_ + begun_->payload_size > most_bytes)) return;
    auto [message, size] = *std::exchange(begun_, std::nullopt);
    message.payload = Blob::allocate(size);
    if (!link_.receive_payload(message.payload.bytes)) return;
    waiting_bytes_ += size;
    waiting_.push_back(std::move(message));
  }
}

}  // namespace meshwright
