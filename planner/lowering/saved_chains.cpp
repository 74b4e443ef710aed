#include "planner/lowering/saved_chains.h"

#include <algorithm>

#include "ops/formula.h"
#include "ops/layouts.h"
#include "planner/lowering/recompute.h"

namespace meshwright {
namespace {

constexpr int kMostRepeatedOps = 12;

class ChainRepeater {
 public:
  explicit ChainRepeater(Draft& draft)
      : draft_(draft),
        late_(draft.backward_start()),
        makers_(draft.makers()),
        owners_(draft.owners()),
        facts_(owners_.size()) {}

  void run(const std::vector<Module>& modules, Recompute pin) {
    for (const Binding& output : draft_.plan.outputs) facts_[output.buffer].must_lie_in_memory = true;
    for (size_t index = 0; index < draft_.tasks.size(); ++index) {
      const bool fuses = is_fusable(draft_.tasks[index]);
      for (const BufferId id : draft_.tasks[index].reads()) {
        if (id == kNoValue) continue;
        facts_[id].must_lie_in_memory = facts_[id].must_lie_in_memory || !fuses;
        if (index >= late_) facts_[owners_[id]].is_saved = true;
      }
    }
    // Where autograd saves a widened value, saving the 16 bits themselves costs less.
    for (const Draft::Task& task : std::span(draft_.tasks).first(late_)) {
      if (!is_fusable(task) || !ops::is<ops::Cast>(task.compute()->op)) continue;
      const Facts& wide = facts_[task.writes()[0]];
      if (wide.is_saved && !wide.must_lie_in_memory && is_16_bit_real(buffer(task.reads()[0]).type.dtype))
        facts_[owners_[task.reads()[0]]].is_saved = true;
    }
    for (const Draft::Task& task : std::span(draft_.tasks).first(late_)) {
      if (!is_fusable(task)) continue;
      const Op& op = task.compute()->op;
      if (recompute_pin_of(op, modules, pin) != Recompute::kNever) trace(op);
    }
    if (std::ranges::none_of(facts_, &Facts::is_dropped)) return;

    std::vector<Draft::Task> backward;
    for (Draft::Task& task : std::span(draft_.tasks).subspan(late_)) {
      for (BufferId& id : task.reads()) {
        if (id != kNoValue && facts_[id].is_dropped) id = again(id, task.phase, backward);
      }
      backward.push_back(std::move(task));
    }
    draft_.tasks.resize(late_);
    std::ranges::move(backward, std::back_inserter(draft_.tasks));
    draft_.remove_dead_tasks();
  }

 private:
  struct Facts {
    bool must_lie_in_memory = false;
    bool is_saved = false;
    bool is_dropped = false;
    BufferId source = kNoValue;  // The one saved value of its size that it follows from, if there is such.
    int ops = 0;                 // From there to here.
    BufferId twin = kNoValue;
  };

  const Buffer& buffer(BufferId id) const { return draft_.plan.buffers[id]; }
  bool is_fusable(const Draft::Task& task) const {
    return task.compute() != nullptr &&
           formula_precision(task.compute()->op, [&](BufferId id) { return buffer(id).type.dtype; });
  }
  bool is_full_size(BufferId input, BufferId result) const {
    return input != kNoValue && buffer(input).type.elements() == buffer(result).type.elements();
  }
  bool stays(BufferId id) const { return facts_[owners_[id]].is_saved && !facts_[id].is_dropped; }

  void trace(const Op& op) {
    const BufferId result = op.outputs[0];
    if (draft_.plan.micro_batches > 1 && !buffer(result).micro_batch) return;
    BufferId source = kNoValue;
    int ops = 1;
    for (const BufferId id : op.inputs) {
      if (!is_full_size(id, result)) continue;
      const BufferId found = stays(id) ? id : facts_[id].source;
      if (found == kNoValue || (source != kNoValue && found != source)) return;
      source = found;
      ops += stays(id) ? 0 : facts_[id].ops;
    }
    if (source == kNoValue || ops > kMostRepeatedOps) return;
    Facts& facts = facts_[result];
    facts.source = source;
    facts.ops = ops;
    facts.is_dropped = facts.is_saved && !facts.must_lie_in_memory;
  }

  BufferId again(BufferId id, Phase phase, std::vector<Draft::Task>& backward) {
    if (facts_[id].twin != kNoValue) return facts_[id].twin;
    Compute copy = *draft_.tasks[makers_[id]].compute();
    for (BufferId& input : copy.op.inputs) {
      if (is_full_size(input, id) ? !stays(input) : input != kNoValue && facts_[input].is_dropped)
        input = again(input, phase, backward);
    }
    copy.op.outputs[0] = facts_[id].twin = draft_.add_twin(id);
    copy.op.backward = true;
    copy.seconds = 0;  // It takes about the time that the saving would.
    backward.push_back({std::move(copy), phase});
    return facts_[id].twin;
  }

  Draft& draft_;
  size_t late_;
  // By buffer.
  std::vector<int> makers_;
  std::vector<BufferId> owners_;
  std::vector<Facts> facts_;
};

}  // namespace

void repeat_saved_chains(Draft& draft, const std::vector<Module>& modules, Recompute pin) {
  ChainRepeater(draft).run(modules, pin);
}

}  // namespace meshwright
