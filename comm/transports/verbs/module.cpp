#include "comm/transports/verbs/transport.h"

namespace meshwright {

Transport* meshwright_join(Rendezvous& rendezvous, const std::string& interface) {
  return join_verbs(rendezvous, interface).release();
}

}  // namespace meshwright
