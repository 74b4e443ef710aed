#include "launch/supervise/script_link.h"

namespace meshwright {

ScriptLink::ScriptLink(EventLoop& loop, Channel::OnMessage on_message)
    : on_message_(std::move(on_message)),
      door_(listen_locally(loop, name_, [this](std::shared_ptr<Channel> channel) { accept(std::move(channel)); })) {}

void ScriptLink::accept(std::shared_ptr<Channel> channel) {
  if (script_) {
    const auto late = latecomers_.emplace(latecomers_.end(), std::move(channel));
    (*late)->start([](const Message&) {}, [this, late](const std::string&) { latecomers_.erase(late); });
    return (*late)->send(Message(failure_of("another process is already using this job's device")));
  }
  script_ = OwnedChannel(std::move(channel));
  connected_ = true;
  script_->start(on_message_, [this](const std::string&) { connected_ = false; });
  if (news_) script_->send(*news_);
}

void ScriptLink::offer(wire::RosterT roster) {
  if (news_ && news_->kind() == wire::Body::Failure) return;
  news_ = Message(std::move(roster));
  tell(*news_);
}

void ScriptLink::tell(Message message) {
  if (script_) script_->send(std::move(message));
}

void ScriptLink::fail_job(const wire::FailureT& failure) {
  if (news_ && news_->kind() == wire::Body::Failure) return;
  news_ = Message(failure);
  tell(*news_);
}

}  // namespace meshwright
