#include "planner/lowering/widenings.h"

#include <algorithm>
#include <map>

#include "ops/formula.h"
#include "ops/layouts.h"
#include "ops/pointwise.h"
#include "planner/lowering/fusion.h"

namespace meshwright {
namespace {

class Repeater {
 public:
  explicit Repeater(Draft& draft) : draft_(draft) {}

  void run() {
    const std::vector<int> makers = draft_.makers();
    std::vector<bool> stored = draft_.are_outputs();
    const DTypeOf dtype_of = [&](BufferId id) { return type(id).dtype; };
    for (const Draft::Task& task : draft_.tasks) {
      const Compute* compute = task.compute();
      const bool fuses =
          compute != nullptr && (formula_precision(compute->op, dtype_of) || summed_dims(draft_.plan, compute->op));
      for (const BufferId id : task.reads()) {
        if (id == kNoValue || makers[id] < 0) continue;
        stored[id] = stored[id] || !fuses || repeats(task.phase) != repeats(draft_.tasks[makers[id]].phase);
      }
    }
    for (Draft::Task& task : std::exchange(draft_.tasks, {})) {
      const bool repeatable = task.compute() != nullptr && is_cheap(task.compute()->op) && !stored[task.writes()[0]];
      if (repeatable) {
        recipes_.emplace(task.writes()[0], *task.compute());
      } else {
        add(std::move(task));
      }
    }
  }

 private:
  const TensorType& type(BufferId id) const { return draft_.plan.buffers[id].type; }

  bool is_cheap(const Op& op) const {
    if (ops::is<ops::Cast>(op)) {
      const DType from = type(op.inputs[0]).dtype;
      return is_16_bit_real(from) && type(op.outputs[0]).dtype == DType::kFloat32;
    }
    if (!ops::is<ops::Subtract>(op) || !recipes_.contains(op.inputs[0])) return false;
    return ops::is<ops::Cast>(recipes_.at(op.inputs[0]).op) && type(op.inputs[0]) == type(op.outputs[0]) &&
           type(op.inputs[1]).elements() < type(op.inputs[0]).elements() && !recipes_.contains(op.inputs[1]);
  }

  // After the recipes of its inputs.
  void add(Draft::Task task) {
    for (BufferId& id : task.reads()) {
      const BufferId wanted = id;
      if (!recipes_.contains(wanted)) continue;
      Compute copy = recipes_.at(wanted);
      recipes_.at(wanted).seconds = 0;  // It counts once.
      copy.op.outputs[0] = draft_.add_twin(wanted);
      copy.op.backward = task.is_backward();
      std::ranges::replace(task.reads(), wanted, copy.op.outputs[0]);
      add({std::move(copy), task.phase});
    }
    draft_.tasks.push_back(std::move(task));
  }

  Draft& draft_;
  std::map<BufferId, Compute> recipes_;
};

}  // namespace

void repeat_widenings(Draft& draft) { Repeater(draft).run(); }

}  // namespace meshwright
