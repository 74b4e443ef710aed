#include "planner/lowering/views.h"

#include <algorithm>

#include "ir/channels_last.h"
#include "ir/strides.h"
#include "ops/formula.h"
#include "ops/layouts.h"

namespace meshwright {
namespace {

class ViewResolver final : ResultOrder {
 public:
  ViewResolver(Draft& draft, const CostModel& costs, bool channels_last)
      : draft_(draft), costs_(costs), channels_last_(channels_last), facts_(draft.plan.buffers.size()) {}

  void run() {
    for (const Binding& input : draft_.plan.inputs) facts_[input.buffer] = {input.buffer, input.kept};
    for (const Binding& output : draft_.plan.outputs)
      facts_[output.buffer].is_output = facts_[output.buffer].wants_rows = true;
    for (auto task = draft_.tasks.rbegin(); task != draft_.tasks.rend(); ++task) {
      const bool reshapes = task->is_view() && ops::is<ops::Reshape>(task->compute()->op);
      if (!reshapes && task->boxing() == nullptr) continue;
      const Facts& result = facts_[task->writes()[0]];
      Facts& source = facts_[task->reads()[0]];
      source.wants_rows = source.wants_rows || result.wants_rows || (reshapes && result.travels);
      source.travels = source.travels || !reshapes;
      if (task->communicates() && !task->just_in_time) source.leaves_early = true;
    }
    std::vector<Draft::Task> given = std::exchange(draft_.tasks, {});
    draft_.tasks.reserve(given.size());
    for (Draft::Task& task : given) add(std::move(task));
    for (Binding& output : draft_.plan.outputs) {
      BufferId& buffer = output.buffer;
      if (facts_[buffer].copy != kNoValue) buffer = facts_[buffer].copy;
      if (!can_leave(buffer)) buffer = copy(buffer, Phase::kEpilogue);
      facts_[facts_[buffer].owner].claimed = true;
    }
  }

 private:
  struct Facts {
    BufferId owner = kNoValue;
    bool claimed = false;  // Its memory outlives the run, as a kept input or an output.
    bool is_part = false;  // It is a view that may leave out or repeat elements.
    bool has_grown = false;
    bool is_output = false;
    bool wants_rows = false;
    bool travels = false;       // It is converted, and so must be row-major or a channels-last image.
    bool leaves_early = false;  // A collective or send begins as soon as it is there.
    BufferId copy = kNoValue;
  };

  Buffer& buffer(BufferId id) { return draft_.plan.buffers[id]; }
  Shape shape(BufferId id) { return buffer(id).largest_shape(draft_.plan.micro_batches); }
  int64_t bytes(BufferId id) { return buffer(id).largest_bytes(draft_.plan.micro_batches); }
  Ints strides(BufferId id) { return buffer(id).strides.empty() ? dense_strides(shape(id)) : buffer(id).strides; }
  double copy_seconds(BufferId id) { return costs_.memory_seconds(2 * static_cast<double>(bytes(id))); }

  void set_strides(BufferId id, Ints strides) {
    if (!same_strides(shape(id), strides, {})) buffer(id).strides = std::move(strides);
  }

  bool may_lie_as(BufferId id, const Ints& model) {
    if (facts_[id].wants_rows) return false;
    if (!facts_[id].travels) return true;
    return channels_last_ && model.size() == kChannelsLast.size() &&
           same_strides(shape(id), dense_strides(shape(id), model), dense_strides(shape(id), kChannelsLast));
  }

  bool can_travel(BufferId id) {
    return buffer(id).strides.empty() ||
           (may_lie_as(id, kChannelsLast) && is_channels_last(buffer(id), draft_.plan.micro_batches));
  }

  bool can_leave(BufferId id) {
    const BufferId owner = facts_[id].owner;
    return !facts_[owner].claimed && (facts_[id].has_grown || (buffer(id).strides.empty() && !facts_[id].is_part));
  }

  BufferId copy(BufferId source, Phase phase) {
    const BufferId result = draft_.add_twin(source);
    facts_.push_back({result});
    Compute compute{{ops::Copy::kName, {TensorArg{}}, {source}, {result}}, {.mesh = buffer(source).mesh}};
    compute.seconds = copy_seconds(source);
    draft_.tasks.push_back({std::move(compute), phase});
    return result;
  }

  // Nothing if it has to copy.
  std::optional<Ints> view_strides(const Op& op) {
    const BufferId source = op.inputs[0];
    const auto of_view = definition_of(op).view_strides;
    if (of_view == nullptr) return strides(source);
    return of_view(op, {buffer(source), shape(source), strides(source), shape(op.outputs[0])});
  }

  const Buffer& buffer_of(BufferId id) override { return buffer(id); }

  // A pointwise op keeps the order of its first input of full size, as ATen's own do.
  void follow(std::span<const BufferId> inputs, std::span<const BufferId> outputs) override {
    for (const BufferId id : inputs) {
      if (id == kNoValue || buffer(id).type.shape != buffer(outputs[0]).type.shape) continue;
      if (std::ranges::count(buffer(id).strides, 0) > 0) continue;
      auto may_follow = [&](BufferId output) { return may_lie_as(output, buffer(id).strides); };
      if (buffer(id).strides.empty() || !std::ranges::all_of(outputs, may_follow)) return;
      for (const BufferId output : outputs) set_strides(output, dense_strides(shape(output), buffer(id).strides));
      return;
    }
  }

  bool has_channels_innermost(BufferId id) override {
    const Ints& strides = buffer(id).strides;
    return strides.size() == kChannelsLast.size() && std::ranges::count(strides, 0) == 0 &&
           same_strides(shape(id), dense_strides(shape(id), strides), dense_strides(shape(id), kChannelsLast));
  }

  void nest(BufferId id, const Ints& model) override {
    if (id != kNoValue && may_lie_as(id, model)) set_strides(id, dense_strides(shape(id), model));
  }

  void put_channels_last(std::span<const BufferId> outputs) override {
    if (!channels_last_ || outputs.empty() || outputs[0] == kNoValue || buffer(outputs[0]).type.rank() != 4) return;
    for (const BufferId id : outputs) nest(id, kChannelsLast);
  }

  void order_results(const Op& op) {
    const OpDefinition& definition = definition_of(op);
    if (definition.order_results != nullptr) {
      definition.order_results(op, *this);
    } else if (definition.image_input && has_channels_innermost(op.inputs.at(*definition.image_input))) {
      put_channels_last(op.outputs);
    } else if (is_pointwise(op)) {
      follow(op.inputs, op.outputs);
    }
  }

  void add(Draft::Task task) {
    for (const BufferId id : task.writes()) {
      if (id != kNoValue) facts_[id].owner = id;
    }
    if (task.boxing() != nullptr) {
      BufferId& source = task.reads()[0];
      if (!can_travel(source))
        source = facts_[source].copy != kNoValue ? facts_[source].copy : copy(source, task.phase);
      const BufferId result = task.writes()[0];
      if (!buffer(source).strides.empty()) set_strides(result, dense_strides(shape(result), kChannelsLast));
      return draft_.tasks.push_back(std::move(task));
    }
    Compute& compute = *task.compute();
    const Op& op = compute.op;
    if (!compute.view) {
      order_results(op);
    } else if (std::optional<Ints> found = view_strides(op)) {
      set_strides(op.outputs[0], std::move(*found));
      facts_[op.outputs[0]].owner = facts_[op.inputs[0]].owner;
      facts_[op.outputs[0]].is_part = facts_[op.inputs[0]].is_part || ops::shows_part(op);
      facts_[op.outputs[0]].has_grown = ops::is<ops::Append>(op);
    } else {
      compute.view = false;
      compute.seconds += copy_seconds(op.outputs[0]);
    }
    const std::vector<BufferId> outputs = op.outputs;
    const Phase phase = draft_.tasks.emplace_back(std::move(task)).phase;
    for (const BufferId id : outputs) {
      if (id == kNoValue) continue;
      const bool must_copy = (facts_[id].leaves_early && !can_travel(id)) || (facts_[id].is_output && !can_leave(id));
      if (!must_copy) continue;
      const BufferId made = copy(id, phase);
      facts_[id].copy = made;
    }
  }

  Draft& draft_;
  const CostModel& costs_;
  bool channels_last_;
  std::vector<Facts> facts_;  // By buffer.
};

}  // namespace

void resolve_views(Draft& draft, const CostModel& costs, bool channels_last) {
  ViewResolver(draft, costs, channels_last).run();
}

}  // namespace meshwright
