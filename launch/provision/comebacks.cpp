#include "launch/provision/comebacks.h"

#include <algorithm>

namespace meshwright {

namespace {

// A node that keeps failing costs a recovery each time, so it waits twice as long after each loss.
constexpr int kMostDoublings = 10;

bool has_same_devices(const wire::WelcomeT& now, const wire::WelcomeT& before) {
  auto name = [](const auto& gpu) { return gpu->name; };
  return std::ranges::equal(now.gpus, before.gpus, {}, name, name);
}

}  // namespace

Comebacks::Comebacks(EventLoop& loop, Daemons& daemons, NodeConnections& connections, double period, OnBack on_back)
    : loop_(loop),
      daemons_(daemons),
      connections_(connections),
      period_ticks_(static_cast<int64_t>(period / seconds_of_ticks(1))),
      on_back_(std::move(on_back)),
      ticks_(loop.every(kTick, [this] { tick(); })) {}

void Comebacks::expect(int place, const wire::ReserveT& request, const wire::WelcomeT& before) {
  absent_[place] =
      std::make_shared<Absent>(Absent{request, before, period_ticks_ << std::min(losses_[place]++, kMostDoublings)});
}

void Comebacks::tick() {
  for (const auto& [place, absent] : absent_) {
    if (--absent->ticks_left > 0) continue;
    absent->ticks_left = period_ticks_;
    absent->channel = {};
    if (const std::optional<NodeAccess> access = daemons_.find_again(place)) knock(place, *access);
  }
}

void Comebacks::knock(int place, const NodeAccess& access) {
  connect(loop_, access.endpoint, access.secret,
          [this, place, weak = std::weak_ptr(absent_.at(place)), endpoint = access.endpoint](
              std::shared_ptr<Channel> channel, const Refusal&) {
            OwnedChannel owned(std::move(channel));
            const std::shared_ptr<Absent> absent = weak.lock();
            if (!absent || !owned) return;
            owned->start([this, place](const Message& message) { hear(place, message); }, [](const std::string&) {});
            owned->send(hello());
            absent->endpoint = endpoint;
            absent->channel = std::move(owned);
            absent->is_granted = false;
          });
}

// The second Welcome lists only the job's GPUs. A node that is busy or unfit is left until the next try.
void Comebacks::hear(int place, const Message& message) {
  const std::shared_ptr<Absent> absent = absent_.at(place);
  const auto* facts = message.as<wire::WelcomeT>();
  if (message.kind() == wire::Body::Granted) {
    absent->is_granted = true;
    absent->channel->send(hello());
  } else if (facts != nullptr && !absent->is_granted && facts->build == absent->before.build) {
    absent->channel->send(Message(absent->request));
  } else if (facts != nullptr && absent->is_granted && has_same_devices(*facts, absent->before)) {
    absent_.erase(place);
    on_back_(place, connections_.add(absent->endpoint, std::move(absent->channel), *facts));
  } else {
    absent->channel = {};
  }
}

}  // namespace meshwright
