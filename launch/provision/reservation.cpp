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

void reserve_devices(NodeConnections& connections, const JobConfig& config, const Secret& key, const std::string& title,
                     const NodeConnections::Abandon& abandon) {
  std::vector<int> nodes = connections.alive();
  std::ranges::sort(nodes, {}, [&](int node) { return connections.facts(node).daemon; });
  wire::ReserveT request;
  request.job = key.job;
  request.key = key.bytes();
  request.title = concat(submitter(), ' ', title);
  for (const int node : nodes) {
    request.gpus = gpus_wanted(connections, config, node);
    if (connections.ask({{node, Message(request)}}, wire::Body::Granted, std::chrono::milliseconds::max(), abandon)
            .empty())
      return;
  }
}

}  // namespace meshwright
