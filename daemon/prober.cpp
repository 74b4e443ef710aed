#include "daemon/prober.h"

#include <algorithm>

namespace meshwright {
namespace {

constexpr std::chrono::seconds kProbeLimit{8};
constexpr double kLongestTimedSeconds = 0.5;
// Larger than a packet, as a link may pass only small ones.
constexpr size_t kProbePartBytes = size_t{256} << 10;
constexpr int kProbePartsAhead = 8;

}  // namespace

struct Prober::Round {
  using Clock = std::chrono::steady_clock;
  struct Trial {
    OwnedChannel channel;
    Clock::time_point start;
    int64_t sent = 0;
    int64_t echoed = 0;
    wire::LinkStateT state;
    bool over = false;
  };

  void begin(Trial& trial, std::shared_ptr<Channel> channel) {
    trial.channel = OwnedChannel(std::move(channel));
    trial.channel->start([this, &trial](const Message&) { hear(trial); },
                         [this, &trial](const std::string& reason) { end(trial, reason); });
    trial.start = Clock::now();
    trial.channel->send(Message(wire::PieceT()));
  }

  // The first echo times the round trip, and the others the bandwidth.
  void hear(Trial& trial) {
    const double seconds = std::chrono::duration<double>(Clock::now() - trial.start).count();
    if (trial.sent == 0) {
      trial.state.round_trip = seconds;
      trial.start = Clock::now();
    } else {
      trial.echoed += kProbePartBytes;
      trial.state.bytes_per_second = static_cast<double>(trial.echoed) / seconds;
      if (trial.echoed >= bytes || seconds > kLongestTimedSeconds) return end(trial, "");
    }
    for (; trial.sent < std::min<int64_t>(bytes, trial.echoed + kProbePartsAhead * kProbePartBytes);
         trial.sent += kProbePartBytes)
      trial.channel->send(Message(wire::PieceT(), -1, part));
  }

  void end(Trial& trial, const std::string& problem) {
    if (std::exchange(trial.over, true)) return;
    trial.state.problem = problem;
    trial.channel = {};
    if (std::ranges::all_of(trials, &Trial::over)) report();
  }

  void report() {
    deadline.reset();
    wire::ProbedT probed;
    for (const Trial& trial : trials) probed.links.push_back(std::make_unique<wire::LinkStateT>(trial.state));
    done(std::move(probed));
  }

  int64_t bytes = 0;
  std::function<void(wire::ProbedT)> done;
  std::vector<Trial> trials;
  Blob part = Blob::of(Bytes(kProbePartBytes));
  Subscription deadline;
};

Endpoint Prober::listen(const std::string& address, const Secret& key) {
  auto echo = [this](std::shared_ptr<Channel> channel) {
    const auto visitor = visitors_.emplace(visitors_.end(), std::move(channel));
    (*visitor)->start([visitor](const Message&) { (*visitor)->send(Message(wire::CopiedT())); },
                      [this, visitor](const std::string&) { visitors_.erase(visitor); });
  };
  return listener_.emplace(loop_, Endpoint{address, 0}, key, echo, [](const std::string&) {}).endpoint();
}

void Prober::probe(const wire::ProbeT& order, std::function<void(wire::ProbedT)> done) {
  const Secret key = Secret::from_bytes(order.key);
  round_ = std::make_shared<Round>(
      Round{std::max<int64_t>(order.bytes, 1), std::move(done), std::vector<Round::Trial>(order.endpoints.size())});
  if (order.endpoints.empty()) return round_->report();
  round_->deadline = loop_.every(kProbeLimit, [round = round_.get()] {
    for (Round::Trial& trial : round->trials) round->end(trial, concat("no answer within ", kProbeLimit.count(), " s"));
  });
  for (size_t index = 0; index < order.endpoints.size(); ++index) {
    connect(loop_, Endpoint::parse(order.endpoints[index]), key,
            [index, weak = std::weak_ptr(round_)](std::shared_ptr<Channel> channel, const Refusal& refusal) {
              const std::shared_ptr<Round> round = weak.lock();
              if (!round || round->trials[index].over) return;
              if (!channel) return round->end(round->trials[index], refusal.text.substr(0, refusal.text.find(". ")));
              round->begin(round->trials[index], std::move(channel));
            });
  }
}

}  // namespace meshwright
