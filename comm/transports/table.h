#pragma once

#include "comm/collectives/transport_info.h"

namespace meshwright {

std::span<const TransportInfo> all_transports();
// Throws if there is none.
const TransportInfo& find_transport(std::string_view name);
const TransportInfo& default_transport(std::string_view backend);

// Adds the state of each.
void probe_transports(wire::WelcomeT& facts);
wire::TransportStateT state_of(const wire::WelcomeT& facts, const TransportInfo& transport);

}  // namespace meshwright
