#include "comm/transports/verbs/network.h"

#include "comm/collectives/link_error.h"

namespace meshwright {
namespace verbs {
namespace {

class VerbsExchange final : public Exchange {
 public:
  VerbsExchange(std::shared_ptr<Network> network, int lane, const std::vector<Send>& sends,
                const std::vector<Receive>& receives)
      : network_(std::move(network)) {
    // Whatever can fail comes before a peer hears of any message.
    messages_.reserve(receives.size() + sends.size());
    for (const Receive& receive : receives) add(receive.peer, receive.bytes, /*writable=*/true);
    const size_t first_send = messages_.size();
    for (const Send& send : sends) add(send.peer, send.bytes, /*writable=*/false);

    for (Message& message : std::span(messages_).first(first_send)) peer_of(message).receive(lane, message);
    for (Message& message : std::span(messages_).subspan(first_send)) peer_of(message).send(lane, message);
    for (const Message& message : messages_) peer_of(message).post_waiting();
  }
  VerbsExchange(const VerbsExchange&) = delete;
  VerbsExchange& operator=(const VerbsExchange&) = delete;

  // A request cannot be withdrawn, and the device must not go on using memory that its owner takes back.
  ~VerbsExchange() override {
    for (const Message& message : messages_) {
      if (!message.finished) peer_of(message).close();
    }
  }

  bool poll() override {
    network_->progress();
    bool finished = true;
    for (Message& message : messages_) {
      if (message.finished) {
        message.region.reset();
        continue;
      }
      finished = false;
      const std::string& failure = peer_of(message).failure();
      if (!failure.empty()) fail_link("RDMA lost rank ", message.peer, ": ", failure);
    }
    return finished;
  }

 private:
  void add(int peer, std::span<const std::byte> bytes, bool writable) {
    const bool small = network_->peer(peer).is_small(bytes.size());
    if (bytes.empty()) return;
    messages_.push_back({peer,
                         {const_cast<std::byte*>(bytes.data()), bytes.size()},
                         small ? nullptr : network_->region_for(bytes, writable)});
  }
  Peer& peer_of(const Message& message) const { return network_->peer(message.peer); }

  std::shared_ptr<Network> network_;
  std::vector<Message> messages_;
};

class VerbsTransport final : public Transport {
 public:
  VerbsTransport(int rank, std::shared_ptr<Network> network) : rank_(rank), network_(std::move(network)) {}

  int rank() const override { return rank_; }
  std::unique_ptr<Exchange> begin(int lane, const std::vector<Send>& sends,
                                  const std::vector<Receive>& receives) override {
    return std::make_unique<VerbsExchange>(network_, lane, sends, receives);
  }
  void set_arena(std::span<std::byte> arena) override { network_->set_arena(arena); }

 private:
  int rank_;
  std::shared_ptr<Network> network_;
};

}  // namespace

std::unique_ptr<Transport> join_with(Rendezvous& rendezvous, const std::string& interface, const Settings& settings) {
  return std::make_unique<VerbsTransport>(rendezvous.rank(),
                                          std::make_shared<Network>(rendezvous, interface, settings));
}

}  // namespace verbs

std::unique_ptr<Transport> join_verbs(Rendezvous& rendezvous, const std::string& interface) {
  return verbs::join_with(rendezvous, interface, {});
}

}  // namespace meshwright
