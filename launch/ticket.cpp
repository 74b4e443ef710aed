#include "launch/ticket.h"

#include <iomanip>

#include "ir/error.h"

namespace meshwright {

std::string Ticket::name(size_t node, int rank) const {
  return rank < 0 ? concat("node ", nodes[node]) : concat("rank ", rank, " on ", nodes[node]);
}

std::string Ticket::text() const {
  return concat(job, ' ', std::quoted(secret_file), ' ', devices_per_node, ' ', memory_bytes, ' ',
                saved_activation_bytes, ' ', static_cast<int>(purpose), ' ', cached_ops, ' ', std::quoted(gpu_name),
                ' ', capability, ' ', multiprocessors, ' ', shares_inputs, ' ', join(nodes, " "));
}

Ticket Ticket::parse(const std::string& text) {
  Ticket ticket;
  std::istringstream words(text);
  int purpose = 0;
  words >> ticket.job >> std::quoted(ticket.secret_file) >> ticket.devices_per_node >> ticket.memory_bytes >>
      ticket.saved_activation_bytes >> purpose >> ticket.cached_ops >> std::quoted(ticket.gpu_name) >>
      ticket.capability >> ticket.multiprocessors >> ticket.shares_inputs;
  ticket.purpose = static_cast<Purpose>(purpose);
  for (std::string node; words >> node;) ticket.nodes.push_back(Endpoint::parse(node));
  require(ticket.ranks() > 0, kTicketVariable, " is malformed. Only `meshwright launch` should set it.");
  return ticket;
}

}  // namespace meshwright
