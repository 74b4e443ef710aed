#include "comm/collectives/transport.h"

#include "base/error.h"
#include "base/process.h"
#include "base/shared_library.h"

namespace meshwright {
namespace {

class LoneTransport final : public Transport {
 public:
  int rank() const override { return 0; }
  std::unique_ptr<Exchange> begin(int, const std::vector<Send>&, const std::vector<Receive>&) override {
    fail("the job's only worker has nobody to send to");
  }
};

}  // namespace

std::unique_ptr<Transport> join_transport(const char* module, Rendezvous& rendezvous, const std::string& interface) {
  if (rendezvous.ranks() == 1) return std::make_unique<LoneTransport>();
  const auto join = SharedLibrary(sibling_program(module)).find<decltype(meshwright_join)>("meshwright_join");
  return std::unique_ptr<Transport>(join(rendezvous, interface));
}

}  // namespace meshwright
