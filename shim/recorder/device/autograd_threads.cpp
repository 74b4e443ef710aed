// Autograd counts the devices once, at a process's first backward pass, and gives each a thread. `mw.init` may come
// after that.
#include <torch/csrc/autograd/engine.h>
#include <torch/library.h>

namespace meshwright {
namespace {

using torch::autograd::Engine;

// Never made: it only lends its access to the engine's protected members.
struct EngineAccess : Engine {
  static void start_missed_threads() {
    Engine& engine = get_default_engine();
    const bool has_counted = engine.*(&EngineAccess::thread_pool_shared_) != nullptr;
    const bool found_none = (engine.*(&EngineAccess::device_ready_queues_)).empty();
    if (has_counted && found_none) (engine.*(&EngineAccess::start_device_threads))();
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(meshwright, library) {
  library.def("start_missed_autograd_threads() -> ()", EngineAccess::start_missed_threads);
}

}  // namespace meshwright
