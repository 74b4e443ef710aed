#include "launch/provision/links.h"

#include <algorithm>

namespace meshwright {
namespace {

// A daemon gives up sooner, and says why.
constexpr std::chrono::seconds kSurveyLimit{15};
constexpr int64_t kTimedBytes = int64_t{1} << 30;

}  // namespace

Links survey_links(NodeConnections& connections, const std::string& interface, bool timed,
                   const NodeConnections::Abandon& abandon) {
  wire::ListenT listen;
  listen.key = Secret::random().bytes();
  listen.interface = interface;
  const std::map<int, Message> doors =
      connections.ask_all(Message(listen), wire::Body::Listening, kSurveyLimit, abandon);
  std::vector<int> nodes;
  for (const auto& door : doors) nodes.push_back(door.first);

  Links links;
  const size_t at_once = timed ? 1 : nodes.size();
  for (size_t first = 1; first < nodes.size(); first += at_once) {
    std::map<int, Message> questions;
    std::map<int, std::vector<int>> peers;
    for (size_t from = 0; from < nodes.size(); ++from) {
      wire::ProbeT probe;
      probe.key = listen.key;
      probe.bytes = timed ? kTimedBytes : 1;
      for (size_t distance = first; distance < std::min(first + at_once, nodes.size()); ++distance) {
        const int to = nodes[(from + distance) % nodes.size()];
        // Only the launcher's own machine knows that node by this address. It is tested as the one that connects.
        if (interface.empty() && connections.is_on_loopback(to) && !connections.is_on_loopback(nodes[from])) continue;
        const auto& door = *doors.at(to).as<wire::ListeningT>();
        links[{nodes[from], to}].problem = door.problem;
        if (!door.problem.empty()) continue;
        probe.endpoints.push_back(door.endpoint);
        peers[nodes[from]].push_back(to);
        links[{nodes[from], to}].problem = "it did not finish the test";
      }
      questions.emplace(nodes[from], Message(std::move(probe)));
    }
    for (const auto& [from, answer] : connections.ask(questions, wire::Body::Probed, kSurveyLimit, abandon)) {
      const auto& states = answer.as<wire::ProbedT>()->links;
      for (size_t index = 0; index < states.size(); ++index) links[{from, peers[from].at(index)}] = *states[index];
    }
  }
  return links;
}

std::vector<int> nodes_to_shed(Links links) {
  std::erase_if(links, [](const auto& link) { return link.second.problem.empty(); });
  std::vector<int> shed;
  while (!links.empty()) {
    std::map<int, int> broken;
    for (const auto& link : links) {
      ++broken[link.first.first];
      ++broken[link.first.second];
    }
    const int worst = std::ranges::max_element(broken, {}, [](const auto& entry) {
                        return std::pair(entry.second, entry.first);
                      })->first;
    std::erase_if(links, [&](const auto& link) { return link.first.first == worst || link.first.second == worst; });
    shed.push_back(worst);
  }
  return shed;
}

}  // namespace meshwright
