#pragma once

#include <map>

#include <deque>
#include "comm/control/channel.h"

namespace meshwright {

struct NodeAccess {
  Endpoint endpoint;
  Secret secret;
};

// Connections to daemons, with their heartbeats. A node's id is its place in the list that was given, and one that
// is added later gets the next.
class NodeConnections {
 public:
  using Abandon = std::function<bool()>;
  struct Listeners {
    std::function<void(int node, Message)> on_message;
    std::function<void(int node, const std::string& text)> on_lost;
  };
  struct Timeouts {
    double of_nodes = 15;
    double of_launcher = 0;  // As the patience in a Beat.
  };

  // Connects and greets, running the loop meanwhile. A node that fails in that is left out, and named in `refusals`.
  NodeConnections(EventLoop& loop, const std::vector<NodeAccess>& nodes, Timeouts timeouts);
  NodeConnections(const NodeConnections&) = delete;
  NodeConnections& operator=(const NodeConnections&) = delete;

  // For the messages that answer no `ask`.
  void listen(Listeners listeners) { listeners_ = std::move(listeners); }
  const std::map<int, std::string>& refusals() const { return refusals_; }
  // Throws with all of them.
  void require_all() const;

  std::vector<int> alive() const;
  const Endpoint& endpoint(int node) const { return nodes_.at(node).endpoint; }
  std::string name(int node) const { return concat("node ", endpoint(node)); }
  const wire::WelcomeT& facts(int node) const { return nodes_.at(node).facts; }
  bool is_on_loopback(int node) const { return nodes_.at(node).on_loopback; }
  bool is_all_on_loopback() const;

  // Does nothing for a node that is lost.
  void send(int node, Message message);
  // Runs the loop until each node has answered or is lost. The answers may be fewer than the questions.
  std::map<int, Message> ask(const std::map<int, Message>& questions, wire::Body answer,
                             std::chrono::milliseconds limit, const Abandon& abandon = {});
  std::map<int, Message> ask_all(const Message& question, wire::Body answer, std::chrono::milliseconds limit,
                                 const Abandon& abandon = {});
  // Asks for the facts again. Returns the nodes that did not answer.
  std::vector<int> greet();
  // The daemon has been greeted.
  int add(const Endpoint& endpoint, OwnedChannel channel, const wire::WelcomeT& facts);
  // Its daemon then ends its part of the job, at once or when it next can.
  void drop(int node) { nodes_.at(node).channel = {}; }

 private:
  struct Node {
    Endpoint endpoint;
    OwnedChannel channel;
    wire::WelcomeT facts;
    bool on_loopback = false;
    int64_t silent_ticks = 0;
    wire::Body awaited = wire::Body::NONE;
    std::optional<Message> answer;
  };

  void adopt(int node, OwnedChannel channel);
  void lose(int node, const std::string& text);
  void tick();

  EventLoop& loop_;
  Timeouts timeouts_;
  std::deque<Node> nodes_;
  std::map<int, std::string> refusals_;
  Listeners listeners_;
  Subscription ticks_;
};

}  // namespace meshwright
