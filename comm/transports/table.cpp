#include "comm/transports/table.h"

#include <algorithm>

namespace meshwright {

// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define MESHWRIGHT_TRANSPORT(folder) TransportInfo folder##_transport();
#include "transports.inc"
#undef MESHWRIGHT_TRANSPORT

std::span<const TransportInfo> all_transports() {
  static const std::vector table = {
#define MESHWRIGHT_TRANSPORT(folder) folder##_transport(),
#include "transports.inc"
#undef MESHWRIGHT_TRANSPORT
  };
  return table;
}

const TransportInfo& find_transport(std::string_view name) {
  const auto found = std::ranges::find(all_transports(), name, &TransportInfo::name);
  require(found != all_transports().end(), "there is no transport ", name);
  return *found;
}

const TransportInfo& default_transport(std::string_view backend) {
  return *std::ranges::find_if(all_transports(),
                               [&](const auto& each) { return each.is_default && each.backend == backend; });
}

void probe_transports(wire::WelcomeT& facts) {
  for (const TransportInfo& transport : all_transports()) {
    wire::TransportStateT& state = *facts.transports.emplace_back(std::make_unique<wire::TransportStateT>());
    state.name = transport.name;
    try {
      transport.probe(state);
    } catch (const std::exception& error) {
      state.lack = error.what();
    }
  }
}

wire::TransportStateT state_of(const wire::WelcomeT& facts, const TransportInfo& transport) {
  for (const auto& state : facts.transports) {
    if (state->name == transport.name) return *state;
  }
  wire::TransportStateT unknown;
  unknown.lack = "its daemon does not know it";
  return unknown;
}

}  // namespace meshwright
