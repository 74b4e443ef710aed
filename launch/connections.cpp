#include "launch/connections.h"

namespace meshwright {

std::vector<OwnedChannel> connect_all(EventLoop& loop, const std::vector<Endpoint>& nodes, const Secret& secret) {
  std::vector<OwnedChannel> channels(nodes.size());
  std::vector<std::string> problems;
  size_t answered = 0;
  for (size_t node = 0; node < nodes.size(); ++node) {
    connect(loop, nodes[node], secret, [&, node](std::shared_ptr<Channel> channel, const std::string& problem) {
      ++answered;
      if (!channel) problems.push_back(concat("cannot connect to node ", nodes[node], ": ", problem));
      channels[node] = OwnedChannel(std::move(channel));
    });
  }
  loop.run_until([&] { return answered == nodes.size(); });
  require(problems.empty(), join(problems, "\nmeshwright: "));
  return channels;
}

}  // namespace meshwright
