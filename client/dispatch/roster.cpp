#include "client/dispatch/roster.h"

#include <algorithm>

namespace meshwright {

std::optional<size_t> Roster::find(int id) const {
  const auto found = std::ranges::find(ids, id);
  return found == ids.end() ? std::nullopt : std::optional<size_t>(found - ids.begin());
}

std::string Roster::name(size_t node, int rank) const {
  return rank < 0 ? concat("node ", nodes.at(node)) : concat("rank ", rank, " on ", nodes.at(node));
}

wire::RosterT to_wire(const Roster& roster) {
  wire::RosterT flat;
  flat.attempt = roster.attempt;
  flat.generation = roster.generation;
  for (const Endpoint& node : roster.nodes) flat.nodes.push_back(concat(node));
  flat.ids = roster.ids;
  flat.devices_per_node = roster.devices_per_node;
  return flat;
}

Roster from_wire(const wire::RosterT& flat) {
  Roster roster{flat.attempt, flat.generation, {}, flat.ids, flat.devices_per_node};
  for (const std::string& node : flat.nodes) roster.nodes.push_back(Endpoint::parse(node));
  return roster;
}

}  // namespace meshwright
