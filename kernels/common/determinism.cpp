#include "kernels/common/determinism.h"

#include <ATen/Context.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include "ops/attention.h"

namespace meshwright {
namespace {

// ATen warns of each call that it cannot make deterministic.
class AlertListener final : public c10::WarningHandler {
 public:
  void process(const c10::Warning& warning) override {
    const bool is_alert = warning.msg().find("deterministic implementation") != std::string::npos;
    heard = heard || is_alert;
    if (!is_alert) c10::WarningHandler::process(warning);
  }

  bool heard = false;
};

}  // namespace

void set_determinism(Determinism wanted) {
  at::globalContext().setDeterministicAlgorithms(wanted != Determinism::kOff, wanted == Determinism::kWarn);
  // A kernel's result may be given the place of an operand.
  at::globalContext().setDeterministicFillUninitializedMemory(false);
}

bool is_repeated(const KernelSpec& spec) {
  return std::ranges::any_of(spec.op.outputs, [&](BufferId id) {
    for (size_t axis = 0; id != kNoValue && axis < spec.buffers[id].layout.size(); ++axis) {
      if (spec.buffers[id].mesh.axes[axis] > 1 && spec.buffers[id].layout[axis] == Sbp::broadcast()) return true;
    }
    return false;
  });
}

// Attention takes its deterministic kernels only where anything else would be an error. Nothing is known of the ops of
// other libraries.
Kernel reproducibly(const KernelSpec& spec, Kernel kernel) {
  const bool insists = ops::is<ops::Attention>(spec.op);
  const bool is_foreign = !is_built_in(spec.op.name);
  return [=, kernel = std::move(kernel), differs = spec.copies_differ](Tensors& inputs, Scalars scalars) {
    at::Context& context = at::globalContext();
    const bool was_on = context.deterministicAlgorithms();
    const bool warned = context.deterministicAlgorithmsWarnOnly();
    const auto restore = c10::make_scope_exit([&, timed = context.benchmarkCuDNN()] {
      context.setDeterministicAlgorithms(was_on, warned);
      context.setBenchmarkCuDNN(timed);
    });
    set_determinism(insists || (was_on && !warned) ? Determinism::kRaise : Determinism::kWarn);
    context.setBenchmarkCuDNN(false);
    AlertListener listener;
    const c10::WarningUtils::WarningHandlerGuard listening(&listener);
    Tensors results = kernel(inputs, scalars);
    if (differs != nullptr) *differs = listener.heard || is_foreign;
    return results;
  };
}

}  // namespace meshwright
