
#include "base/machine.h"
#include "kernels/common/backend_info.h"

namespace meshwright {

BackendInfo cpu_backend() {
  auto probe = [](wire::WelcomeT& facts) {
    facts.processor = processor_name();
    facts.cores = usable_cores();
    facts.free_bytes = free_memory_bytes();
  };
  return {"cpu", "meshwright-worker", probe,
          [](bool tuned) { return Capabilities{.fuses = tuned, .channels_last = tuned}; }};
}

}  // namespace meshwright
