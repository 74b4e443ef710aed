#include "launch/provision/node_connections.h"

#include <algorithm>
#include "comm/control/dialing.h"

namespace meshwright {
namespace {

constexpr std::chrono::seconds kGreetingLimit{10};

}  // namespace

NodeConnections::NodeConnections(EventLoop& loop, const std::vector<NodeAccess>& nodes, Timeouts timeouts)
    : loop_(loop), timeouts_(timeouts), nodes_(nodes.size()) {
  auto refuse = [this](int node, const std::string& text) {
    refusals_.try_emplace(node, text);
    drop(node);
  };
  listeners_.on_lost = refuse;
  listeners_.on_message = [=, this](int node, const Message& message) {
    if (const auto* failure = message.as<wire::FailureT>()) refuse(node, concat(name(node), ": ", failure->text));
  };
  size_t answered = 0;
  std::vector<Dial> dials;
  for (int node = 0; node < std::ssize(nodes); ++node) {
    nodes_[node].endpoint = nodes[node].endpoint;
    auto connected = [&, node](std::shared_ptr<Channel> channel, const Refusal& refusal) {
      ++answered;
      if (!channel) return refuse(node, concat("cannot connect to ", name(node), ": ", refusal.text));
      adopt(node, OwnedChannel(std::move(channel)));
    };
    dials.push_back({nodes[node].endpoint, nodes[node].secret, connected});
  }
  connect_all(loop, std::move(dials));
  loop.run_until([&] { return answered == nodes.size(); });
  for (const int node : greet())
    refuse(node, concat(name(node), " did not greet the launcher within ", kGreetingLimit.count(), " s"));
  for (const int node : alive()) {
    if (facts(node).protocol == kProtocol) continue;
    refuse(node, concat(name(node), " speaks protocol ", facts(node).protocol, " (", facts(node).build,
                        "), but this client speaks protocol ", kProtocol, " (", build_name(), ')'));
  }
  listeners_ = {[](int, const Message&) {}, [](int, const std::string&) {}};
  tick();
  ticks_ = loop.every(kTick, [this] { tick(); });
}

int NodeConnections::add(const Endpoint& endpoint, OwnedChannel channel, const wire::WelcomeT& facts) {
  const auto node = static_cast<int>(nodes_.size());
  nodes_.push_back({endpoint, {}, facts});
  adopt(node, std::move(channel));
  return node;
}

void NodeConnections::adopt(int node, OwnedChannel channel) {
  const std::string address = channel->local_address();
  nodes_[node].on_loopback = address.starts_with("127.") || address == "::1";
  channel->set_patience(2 * timeouts_.of_nodes);
  auto hear = [this, node](Message message) {
    Node& sender = nodes_[node];
    sender.silent_ticks = 0;
    if (message.kind() != sender.awaited) return listeners_.on_message(node, std::move(message));
    sender.awaited = wire::Body::NONE;
    sender.answer = std::move(message);
  };
  channel->start(hear, [this, node](const std::string& reason) {
    lose(node, concat("lost the connection to ", name(node), ": ", reason));
  });
  nodes_[node].channel = std::move(channel);
}

void NodeConnections::lose(int node, const std::string& text) {
  drop(node);
  listeners_.on_lost(node, text);
}

void NodeConnections::tick() {
  wire::BeatT beat;
  beat.patience = timeouts_.of_launcher;
  for (const int node : alive()) {
    send(node, Message(beat));
    // The silence began up to a tick before the first that counts it.
    if (seconds_of_ticks(++nodes_[node].silent_ticks + 1) > timeouts_.of_nodes)
      lose(node, concat(name(node), " has been silent for ", timeouts_.of_nodes, " s"));
  }
}

void NodeConnections::require_all() const {
  std::vector<std::string> texts;
  for (const auto& entry : refusals_) texts.push_back(entry.second);
  require(texts.empty(), join(texts, "\nmeshwright: "));
}

std::vector<int> NodeConnections::alive() const {
  std::vector<int> ids;
  for (int node = 0; node < std::ssize(nodes_); ++node) {
    if (nodes_[node].channel) ids.push_back(node);
  }
  return ids;
}

bool NodeConnections::is_all_on_loopback() const {
  return std::ranges::all_of(alive(), [this](int node) { return is_on_loopback(node); });
}

void NodeConnections::send(int node, Message message) {
  if (nodes_.at(node).channel) nodes_[node].channel->send(std::move(message));
}

std::map<int, Message> NodeConnections::ask(const std::map<int, Message>& questions, wire::Body answer,
                                            std::chrono::milliseconds limit, const Abandon& abandon) {
  for (const auto& [node, question] : questions) {
    nodes_.at(node).awaited = answer;
    send(node, question);
  }
  auto is_over = [this](const auto& entry) { return nodes_[entry.first].answer || !nodes_[entry.first].channel; };
  loop_.run_until([&] { return (abandon && abandon()) || std::ranges::all_of(questions, is_over); }, limit);
  std::map<int, Message> answers;
  for (const auto& entry : questions) {
    Node& node = nodes_[entry.first];
    node.awaited = wire::Body::NONE;
    if (node.answer) answers.emplace(entry.first, *std::exchange(node.answer, std::nullopt));
  }
  return answers;
}

std::map<int, Message> NodeConnections::ask_all(const Message& question, wire::Body answer,
                                                std::chrono::milliseconds limit, const Abandon& abandon) {
  std::map<int, Message> questions;
  for (const int node : alive()) questions.emplace(node, question);
  return ask(questions, answer, limit, abandon);
}

std::vector<int> NodeConnections::greet() {
  const std::map<int, Message> answers = ask_all(hello(), wire::Body::Welcome, kGreetingLimit);
  for (const auto& [node, answer] : answers) nodes_[node].facts = wire::WelcomeT(*answer.as<wire::WelcomeT>());
  std::vector<int> mute = alive();
  std::erase_if(mute, [&](int node) { return answers.contains(node); });
  return mute;
}

}  // namespace meshwright
