#include "comm/files/remote_files.h"

#include <algorithm>

#include "comm/collectives/link_error.h"

namespace meshwright {

namespace {

// A daemon closes a connection that has been silent for a minute.
constexpr std::chrono::seconds kLongestIdle{30};
constexpr int kMostTries = 6;
// Small enough for a slow link to answer in time.
constexpr size_t kRecalledAtOnce = size_t{4} << 20;

}  // namespace

RemoteFiles::Peer& RemoteFiles::reach(const std::string& node) {
  const auto now = std::chrono::steady_clock::now();
  std::erase_if(peers_, [&](const auto& entry) {
    return !entry.second.problem.empty() || now - entry.second.last_used > kLongestIdle;
  });
  Peer& peer = peers_[node];
  peer.last_used = now;
  if (peer.channel) return peer;
  // A daemon closes the oldest handshake when too many workers come at once.
  bool is_crowded = true;
  for (int tries = 0; is_crowded && tries < kMostTries; ++tries) {
    loop_.run_until([] { return false; }, tries * kTick);
    peer.problem.clear();
    connect(loop_, Endpoint::parse(node), key_, [&](std::shared_ptr<Channel> channel, const Refusal& refusal) {
      peer.problem = refusal.text;
      is_crowded = !channel && refusal.answered;
      peer.channel = OwnedChannel(std::move(channel));
    });
    loop_.run_until([&] { return peer.channel || !peer.problem.empty(); });
  }
  if (!peer.channel) fail_link("cannot connect to node ", node, ": ", peer.problem);
  peer.channel->start([&peer](Message message) { peer.answer = std::move(message); },
                      [&peer](const std::string& reason) { peer.problem = reason; });
  return peer;
}

void RemoteFiles::read(const std::string& node, const std::string& name, int64_t offset, std::span<std::byte> into) {
  for (size_t done = 0; done < into.size(); done += kRecalledAtOnce) {
    Peer& peer = reach(node);
    wire::RecallT wanted;
    wanted.name = name;
    wanted.offset = offset + static_cast<int64_t>(done);
    wanted.bytes = static_cast<int64_t>(std::min(kRecalledAtOnce, into.size() - done));
    peer.channel->send(Message(wanted));
    auto has_ended = [&] { return peer.answer || !peer.problem.empty(); };
    for (int64_t ticks = 1; !loop_.run_until(has_ended, kTick); ++ticks) {
      if (seconds_of_ticks(ticks) > patience_) peer.problem = concat("no answer within ", patience_, " s");
    }
    if (!peer.answer) fail_link("lost the connection to node ", node, ": ", peer.problem);
    const Message answer = *std::exchange(peer.answer, std::nullopt);
    if (const auto* failure = answer.as<wire::FailureT>()) fail_link("node ", node, ": ", failure->text);
    require(std::ssize(answer.payload.bytes) == wanted.bytes, "node ", node, " sent a part of the wrong size");
    std::ranges::copy(answer.payload.bytes, into.subspan(done).begin());
  }
}

}  // namespace meshwright
