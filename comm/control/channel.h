#pragma once

#include <functional>
#include <memory>
#include <string>

#include "comm/control/descriptor.h"
#include "comm/control/endpoint.h"
#include "comm/control/event_loop.h"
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
  virtual std::string local_address() const = 0;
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

// For a socket shared with a child process, which needs no TLS.
std::shared_ptr<Channel> adopt_socket(EventLoop& loop, Descriptor socket);

// Opens a TLS 1.3 connection keyed by the secret. Within seconds, `done` gets a channel or else what went wrong.
void connect(EventLoop& loop, const Endpoint& endpoint, const Secret& secret,
             std::function<void(std::shared_ptr<Channel>, const std::string& problem)> done);

// Accepts the connections that know the secret, on one address.
class Listener {
 public:
  using OnAccept = std::function<void(std::shared_ptr<Channel>)>;
  using OnRefuse = std::function<void(const std::string& who_and_why)>;

  Listener(EventLoop& loop, const Endpoint& endpoint, const Secret& secret, OnAccept on_accept, OnRefuse on_refuse);
  Listener(const Listener&) = delete;
  Listener& operator=(const Listener&) = delete;
  ~Listener();

  // With the port that the system chose, if 0 was asked for.
  Endpoint endpoint() const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace meshwright
