// The start and the end of the thread on which autograd runs the device's backward passes.
#include <ATen/ops/empty.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/library.h>

namespace meshwright {
namespace {

using torch::autograd::Engine;

// Never made: it only lends its access to the engine's protected members.
struct EngineAccess : Engine {
  // Autograd counts the devices once, at a process's first backward pass. `mw.init` may come after that.
  static void start_missed_threads() {
    Engine& engine = get_default_engine();
    const bool has_counted = engine.*(&EngineAccess::thread_pool_shared_) != nullptr;
    const bool found_none = (engine.*(&EngineAccess::device_ready_queues_)).empty();
    if (has_counted && found_none) (engine.*(&EngineAccess::start_device_threads))();
  }

  // The thread may release a pass's Python objects after `backward` has returned, and aborts the process if Python has
  // begun to exit by then. So it gets one more pass, which has no such objects and records nothing.
  static void await_thread() {
    if ((get_default_engine().*(&EngineAccess::device_ready_queues_)).empty()) return;
    const c10::InferenceMode outside(false);
    const at::Tensor leaf = at::empty({0}, at::kPrivateUse1).requires_grad_();
    torch::autograd::grad({leaf}, {leaf}, {at::empty({0}, at::kPrivateUse1)});
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(meshwright, library) {
  library.def("start_missed_autograd_threads() -> ()", EngineAccess::start_missed_threads);
  library.def("await_autograd_thread() -> ()", EngineAccess::await_thread);
}

}  // namespace meshwright
