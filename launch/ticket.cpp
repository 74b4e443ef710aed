#include "launch/ticket.h"

#include <iomanip>

#include "ir/error.h"

namespace meshwright {

std::string Ticket::text() const {
  return concat(link, ' ', ranks, ' ', memory_bytes, ' ', saved_activation_bytes, ' ', static_cast<int>(purpose), ' ',
                cached_ops, ' ', journal_bytes, ' ', snapshot_seconds, ' ', wants_page, ' ', std::quoted(gpu_name), ' ',
                capability, ' ', multiprocessors, ' ', shares_inputs);
}

Ticket Ticket::parse(const std::string& text) {
  Ticket ticket;
  std::istringstream words(text);
  int purpose = 0;
  words >> ticket.link >> ticket.ranks >> ticket.memory_bytes >> ticket.saved_activation_bytes >> purpose >>
      ticket.cached_ops >> ticket.journal_bytes >> ticket.snapshot_seconds >> ticket.wants_page >>
      std::quoted(ticket.gpu_name) >> ticket.capability >> ticket.multiprocessors >> ticket.shares_inputs;
  ticket.purpose = static_cast<Purpose>(purpose);
  require(words && ticket.ranks > 0, kTicketVariable, " is malformed. Only `meshwright launch` should set it.");
  return ticket;
}

}  // namespace meshwright
