#pragma once

#include <functional>
#include <memory>
#include <string>

#include <atomic>
#include "base/descriptor.h"
#include "base/event_loop.h"
#include "comm/control/endpoint.h"
#include "comm/control/message.h"
#include "comm/control/secret.h"

namespace meshwright {

// An ordered stream of messages in both directions. Use it only on its event loop's thread.
class Channel {
 public:
  using OnMessage = std::function<void(Message)>;
  using OnClose = std::function<void(const std::string& reason)>;

  virtual ~Channel() = default;

  // May be called again, to hand the channel over. An exception from `on_message` closes it, with that as the reason.
  virtual void start(OnMessage on_message, OnClose on_close) = 0;
  // Queues the message. On a closed channel it is dropped.
  virtual void send(Message message) = 0;
  // No callback runs afterwards.
  virtual void close() = 0;
  // The IP address of this end.
  virtual std::string local_address() const { return {}; }
  // The job whose key the other end has proved, or nothing for the daemon's own secret.
  virtual std::string job() const { return {}; }
  // How long the network may be down before the channel closes. At first that is 15 s.
  virtual void set_patience(double /*seconds*/) {}
};

// Closes a channel when it goes, so that no callback outlives its owner.
class OwnedChannel {
 public:
  OwnedChannel() = default;
  explicit OwnedChannel(std::shared_ptr<Channel> channel) : channel_(std::move(channel)) {}
  OwnedChannel(OwnedChannel&&) = default;
  OwnedChannel& operator=(OwnedChannel&& other) noexcept {
    channel_.swap(other.channel_);
    return *this;
  }
  ~OwnedChannel() {
    if (channel_) channel_->close();
  }

  explicit operator bool() const { return channel_ != nullptr; }
  Channel* operator->() const { return channel_.get(); }

 private:
  std::shared_ptr<Channel> channel_;
};

// The bytes of all the messages that this process has sent and received.
struct Traffic {
  std::atomic<int64_t> sent = 0;
  std::atomic<int64_t> received = 0;
};
inline Traffic process_traffic;

// For a socket shared with a child process, which needs no TLS.
std::shared_ptr<Channel> adopt_socket(EventLoop& loop, Descriptor socket);

// Only the same user's processes on this machine can reach it, and it leaves no file behind.
Subscription listen_locally(EventLoop& loop, const std::string& name,
                            std::function<void(std::shared_ptr<Channel>)> on_accept);
// Throws if nothing listens under that name.
std::shared_ptr<Channel> connect_locally(EventLoop& loop, const std::string& name);

struct Refusal {
  std::string text;
  bool answered = false;  // Something listens there.
};

// Opens a TLS 1.3 connection keyed by the secret. Within seconds, `done` gets a channel or else what went wrong.
void connect(EventLoop& loop, const Endpoint& endpoint, const Secret& secret,
             std::function<void(std::shared_ptr<Channel>, const Refusal&)> done);

// Accepts the connections that know the secret, on one address.
class Listener {
 public:
  // Another handshake ends the oldest, so that strangers cannot keep the door shut by holding it.
  static constexpr size_t kMostHandshakes = 256;

  using OnAccept = std::function<void(std::shared_ptr<Channel>)>;
  using OnRefuse = std::function<void(const std::string& who_and_why)>;

  Listener(EventLoop& loop, const Endpoint& endpoint, const Secret& secret, OnAccept on_accept, OnRefuse on_refuse);
  Listener(const Listener&) = delete;
  Listener& operator=(const Listener&) = delete;
  ~Listener();

  // With the port that the system chose, if 0 was asked for.
  Endpoint endpoint() const;
  // Accepts a job's key too, for as long as the result is held.
  Subscription admit(const Secret& of_job);

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace meshwright
