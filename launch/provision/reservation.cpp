#include "launch/provision/reservation.h"

#include <pwd.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>

namespace meshwright {
namespace {

std::string submitter() {
  std::array<char, HOST_NAME_MAX + 1> host{};
  gethostname(host.data(), HOST_NAME_MAX);
  const passwd* user = getpwuid(geteuid());
  return concat(user == nullptr ? concat(geteuid()) : user->pw_name, '@', host.data());
}

// As in a Reserve. Daemons on one machine must each see enough GPUs to leave the others theirs.
int gpus_wanted(const NodeConnections& connections, const JobConfig& config, int node) {
  if (config.wanted_device() == DeviceKind::kCpu) return 0;
  const std::vector<int> all = connections.alive();
  auto is_beside = [&](int other) { return connections.facts(other).machine == connections.facts(node).machine; };
  const auto count = static_cast<int>(config.devices_per_node.value_or(0) * std::ranges::count_if(all, is_beside));
  const bool all_have = std::ranges::all_of(all, [&](int other) { return !connections.facts(other).gpus.empty(); });
  return count > 0 && all_have ? count : -1;
}

}  // namespace

std::vector<wire::ReserveT> reserve_devices(NodeConnections& connections, const JobConfig& config, const Secret& key,
                                            const std::string& title, const std::string& owner,
                                            const NodeConnections::Abandon& abandon) {
  std::vector<int> nodes = connections.alive();
  std::ranges::sort(nodes, {}, [&](int node) { return connections.facts(node).daemon; });
  wire::ReserveT request;
  request.job = key.job;
  request.key = key.bytes();
  request.title = concat(submitter(), ' ', title);
  request.owner = owner;
  std::vector requests(nodes.size(), request);
  for (const int node : nodes) requests.at(node).gpus = gpus_wanted(connections, config, node);
  for (const int node : nodes) {
    if (connections
            .ask({{node, Message(requests[node])}}, wire::Body::Granted, std::chrono::milliseconds::max(), abandon)
            .empty())
      break;
  }
  return requests;
}

}  // namespace meshwright
