#include "comm/transports/verbs/peer.h"

#include <algorithm>

namespace meshwright::verbs {
namespace {

constexpr size_t kLargestLetter = 4096;

}  // namespace

Peer::Peer(Device& device, int rank, const Settings& settings)
    : device_(device), settings_(settings), letter_bytes_(std::min(kLargestLetter, settings.largest_request)) {
  require(letter_bytes_ >= sizeof(Head), "RDMA needs messages of ", sizeof(Head), " bytes, but a port allows only ",
          letter_bytes_);
  for (const int credits : {settings.letter_credits, settings.bulk_credits}) {
    require(credits >= 1 && credits <= Connection::kMostDepth, "an RDMA connection cannot have ", credits, " credits");
  }
  letters_.emplace(device, 2 * rank, Connection::Shape{settings.letter_credits, letter_bytes_});
  bulk_.emplace(device, 2 * rank + 1, Connection::Shape{settings.bulk_credits, sizeof(Head)});
}

template <class Work>
void Peer::attempt(Work work) {
  try {
    work();
  } catch (const Error& error) {
    note_failure(error.what());
  }
}

void Peer::note_failure(const std::string& reason) {
  if (failure_.empty()) failure_ = reason;
}

void Peer::connect(const Ends& other, const Address& address) {
  attempt([&] {
    letters_->connect(other.letters, address, settings_.ack_timeout);
    bulk_->connect(other.bulk, address, settings_.ack_timeout);
  });
}

void Peer::send(int lane, Message& message) {
  const Name name{lane, sends_by_lane_[lane]++};
  if (!letters_) return;
  if (const auto offer = offers_.extract(name)) {
    attempt([&] { start(offer.mapped(), message); });
  } else if (is_small(message.bytes.size()) && ahead_.size() < settings_.most_ahead) {
    ahead_.insert(name);
    outbox_.push_back({{Kind::kBytes, name, message.bytes.size()}, &message});
  } else {
    unoffered_[name] = &message;
  }
}

void Peer::receive(int lane, Message& message) {
  const Name name{lane, receives_by_lane_[lane]++};
  if (!letters_) return;
  // Even for a message that has come, as the offer lets another go ahead.
  Head& offer = outbox_.emplace_back(Outgoing{{Kind::kOffer, name, message.bytes.size()}}).head;
  if (message.region) offer.place = {reinterpret_cast<uintptr_t>(message.bytes.data()), message.region->rkey};
  if (const auto early = early_.extract(name)) {
    attempt([&] { deliver(name, early.mapped(), message); });
  } else {
    receives_[name] = &message;
  }
}

void Peer::complete(const ibv_wc& completion) {
  if (!letters_) return;
  if (completion.status != IBV_WC_SUCCESS) return note_failure(device_.explain(completion));
  Connection& connection = Connection::owner_of(completion) % 2 == 0 ? *letters_ : *bulk_;
  attempt([&] { connection.complete(completion, [this](std::span<const std::byte> letter) { read(letter); }); });
}

void Peer::post_waiting() {
  if (!failure_.empty()) return;
  attempt([&] {
    letters_->return_credits();
    bulk_->return_credits();
    post_letters(*letters_, outbox_);
    for (post_letters(*bulk_, written_); !writing_.empty() && bulk_->can_write(); post_letters(*bulk_, written_)) {
      post_write();
    }
  });
}

void Peer::probe() {
  if (!failure_.empty()) return;
  attempt([&] {
    letters_->probe();
    bulk_->probe();
  });
}

// The queues keep their pointers to messages, but nothing follows them once the connections have gone.
void Peer::close() {
  note_failure("an earlier exchange with it was given up");
  letters_.reset();
  bulk_.reset();
}

void Peer::read(std::span<const std::byte> letter) {
  Head head{};
  require(letter.size() >= sizeof head, "it sent a letter of only ", letter.size(), " bytes");
  std::memcpy(&head, letter.data(), sizeof head);
  const std::span<const std::byte> body = letter.subspan(sizeof head);
  if (head.kind == Kind::kOffer) return take_offer(head);
  const auto receive = receives_.extract(head.name);
  if (head.kind == Kind::kWritten) {
    require(!receive.empty(), "it wrote a message that was not offered");
    receive.mapped()->finished = true;
  } else if (receive) {
    deliver(head.name, body, *receive.mapped());
  } else {
    early_[head.name].assign(body.begin(), body.end());
  }
}

void Peer::take_offer(const Head& offer) {
  if (ahead_.erase(offer.name) != 0) return;
  if (const auto send = unoffered_.extract(offer.name)) return start(offer, *send.mapped());
  offers_[offer.name] = offer;
}

void Peer::start(const Head& offer, Message& message) {
  check_size(offer.name, message.bytes.size(), offer.size);
  if (is_small(offer.size)) {
    outbox_.push_back({{Kind::kBytes, offer.name, offer.size}, &message});
  } else {
    writing_[offer.name.lane].push_back({{Kind::kWritten, offer.name, offer.size, offer.place}, &message});
  }
}

void Peer::deliver(const Name& name, std::span<const std::byte> bytes, Message& message) {
  check_size(name, bytes.size(), message.bytes.size());
  std::ranges::copy(bytes, message.bytes.begin());
  message.finished = true;
}

void Peer::check_size(const Name& name, size_t sent, size_t expected) {
  require(sent == expected, "in lane ", name.lane, ", a send of ", sent, " bytes met a receive of ", expected);
}

void Peer::post_letters(Connection& connection, std::deque<Outgoing>& queue) {
  for (; !queue.empty() && connection.can_send(); queue.pop_front()) {
    const auto& [head, message, written] = queue.front();
    connection.send(std::as_bytes(std::span(&head, 1)),
                    head.kind == Kind::kBytes ? message->bytes : std::span<std::byte>(),
                    message == nullptr ? nullptr : &message->finished);
  }
}

// One piece, of the lane whose turn it is.
void Peer::post_write() {
  auto lane = writing_.upper_bound(last_lane_);
  if (lane == writing_.end()) lane = writing_.begin();
  last_lane_ = lane->first;
  auto& [head, message, written] = lane->second.front();
  const size_t size = std::min(settings_.largest_request, head.size - written);
  bulk_->write(message->bytes.subspan(written, size), message->region->lkey,
               {head.place.address + written, head.place.key});
  written += size;
  if (written < head.size) return;
  written_.push_back(lane->second.front());
  lane->second.pop_front();
  if (lane->second.empty()) writing_.erase(lane);
}

}  // namespace meshwright::verbs
