#pragma once

#include <list>

#include "comm/control/channel.h"

namespace meshwright {

// The launcher's end of its connection to the script. The first process to connect gets the job's device.
class ScriptLink {
 public:
  ScriptLink(EventLoop& loop, Channel::OnMessage on_message);

  const std::string& name() const { return name_; }
  bool is_connected() const { return connected_; }
  // A script that comes later gets the latest roster, or else the first failure.
  void offer(wire::RosterT roster);
  void fail_job(const wire::FailureT& failure);
  // Only a script that is there now gets it.
  void tell(Message message);

 private:
  void accept(std::shared_ptr<Channel> channel);

  std::string name_ = "meshwright-" + random_hex(16);
  Channel::OnMessage on_message_;
  OwnedChannel script_;
  bool connected_ = false;
  std::list<OwnedChannel> latecomers_;
  std::optional<Message> news_;
  Subscription door_;
};

}  // namespace meshwright
