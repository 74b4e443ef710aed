#include "planner/views.h"

#include <algorithm>

#include "ir/channels_last.h"
#include "ir/formula.h"
#include "ir/ops.h"
#include "ir/strides.h"

namespace meshwright {
namespace {

class ViewResolver {
 public:
  ViewResolver(Draft& draft, const CostModel& costs, bool channels_last)
      : draft_(draft), costs_(costs), channels_last_(channels_last), facts_(draft.plan.buffers.size()) {}

  void run() {
    for (const Binding& input : draft_.plan.inputs) facts_[input.buffer] = {input.buffer, input.kept};
    for (const Binding& output : draft_.plan.outputs)
      facts_[output.buffer].is_output = facts_[output.buffer].wants_rows = true;
    for (auto task = draft_.tasks.rbegin(); task != draft_.tasks.rend(); ++task) {
      const bool reshapes = task->is_view() && task->compute()->op.name == ops::kReshape;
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
    bool is_output = false;
    bool wants_rows = false;
    bool travels = false;       // It is converted, and so must be row-major or a channels-last image.
    bool leaves_early = false;  // A collective or send begins as soon as it is there.
    BufferId copy = kNoValue;
  };

  Buffer& buffer(BufferId id) { return draft_.plan.buffers[id]; }
  Shape shape(BufferId id) { return buffer(id).largest_shape(draft_.plan.turns); }
  int64_t bytes(BufferId id) { return buffer(id).largest_bytes(draft_.plan.turns); }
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
           (may_lie_as(id, kChannelsLast) && is_channels_last(buffer(id), draft_.plan.turns));
  }

  bool can_leave(BufferId id) {
    const BufferId owner = facts_[id].owner;
    return buffer(id).strides.empty() && !facts_[owner].claimed && !facts_[id].is_part;
  }

  BufferId copy(BufferId source, Phase phase) {
    const BufferId result = draft_.add_twin(source);
    facts_.push_back({result});
    Compute compute{{ops::kCopy, {TensorArg{}}, {source}, {result}}, {.mesh = buffer(source).mesh}};
    compute.seconds = copy_seconds(source);
    draft_.tasks.push_back({std::move(compute), phase});
    return result;
  }

  // Nothing if it has to copy.
  std::optional<Ints> view_strides(const Op& op) {
    const BufferId source = op.inputs[0];
    if (op.name == ops::kReshape) {
      if (buffer(source).strides.empty()) return Ints();
      const Shape from = shape(source);
      const Shape to = shape(op.outputs[0]);
      return product(from) == product(to) ? reshaped_strides(from, buffer(source).strides, to) : std::nullopt;
    }
    Ints result = strides(source);
    if (op.name == ops::kPermute) {
      const Ints given = result;
      std::ranges::transform(dims_of(op.args[1], given.size()), result.begin(),
                             [&](int64_t dim) { return given[dim]; });
    } else if (op.name == ops::kSlice) {
      result[dims_of(op.args[1], result.size())[0]] *= op.arg<int64_t>(3);
    } else if (op.name == ops::kExpand) {
      const Shape& from = buffer(source).type.shape;
      for (size_t dim = 0; dim < from.size(); ++dim) result[dim] *= from[dim] == 1 ? 0 : 1;
      result.insert(result.begin(), buffer(op.outputs[0]).type.shape.size() - from.size(), 0);
    }
    return result;
  }

  // A pointwise op keeps the order of its first input of full size, as ATen's own do.
  void follow_inputs(std::span<const BufferId> inputs, std::span<const BufferId> outputs) {
    for (const BufferId id : inputs) {
      if (id == kNoValue || buffer(id).type.shape != buffer(outputs[0]).type.shape) continue;
      if (std::ranges::count(buffer(id).strides, 0) > 0) continue;
      auto may_follow = [&](BufferId output) { return may_lie_as(output, buffer(id).strides); };
      if (buffer(id).strides.empty() || !std::ranges::all_of(outputs, may_follow)) return;
      for (const BufferId output : outputs) set_strides(output, dense_strides(shape(output), buffer(id).strides));
      return;
    }
  }

  bool keeps_channels_last(const Op& op) {
    if (op.outputs.empty() || op.outputs[0] == kNoValue || buffer(op.outputs[0]).type.rank() != 4) return false;
    // A weight is row-major, and its update is fastest if its gradient is too.
    const bool convolves = op.name == "aten::convolution" || op.name == ops::kConvolutionInputGrad;
    // cuDNN has no such kernels in double precision.
    if (convolves)
      return is_floating(buffer(op.outputs[0]).type.dtype) && buffer(op.outputs[0]).type.dtype != DType::kFloat64;
    auto is_so = [&](BufferId id) {  // Or a slice of such images.
      const Ints& strides = buffer(id).strides;
      return strides.size() == kChannelsLast.size() && std::ranges::count(strides, 0) == 0 &&
             same_strides(shape(id), dense_strides(shape(id), strides), dense_strides(shape(id), kChannelsLast));
    };
    if (op.name == "aten::cat") return std::ranges::all_of(op.inputs, is_so);
    return image_input(op) && is_so(op.inputs.at(*image_input(op)));
  }

  void order_results(const Op& op) {
    auto order = [&](BufferId id, const Ints& model) {
      if (id != kNoValue && may_lie_as(id, model)) set_strides(id, dense_strides(shape(id), model));
    };
    if (op.name == ops::kFused) {
      for (int64_t member = 0; member < op.arg<int64_t>(kFusedMembers); ++member) {
        follow_inputs(share_of_member(op, op.inputs, member), share_of_member(op, op.outputs, member));
      }
    } else if (op.name == ops::kFusedSums) {
      const size_t whole = op.outputs.size() - op.arg<int64_t>(op.args.size() - 2);
      if (whole > 0) follow_inputs(op.inputs, std::span(op.outputs).first(whole));
    } else if (op.name == ops::kAttention) {  // As the flash kernels leave theirs.
      follow_inputs(std::span(op.inputs).first(1), std::span(op.outputs).first(1));
      order(op.outputs[1], {3, 1, 2});
    } else if (op.name == ops::kAttentionBackward) {
      for (const BufferId id : op.outputs) order(id, {4, 2, 3, 1});
    } else if (channels_last_ && keeps_channels_last(op)) {
      for (const BufferId id : op.outputs) order(id, kChannelsLast);
    } else if (is_pointwise(op) || op.name == ops::kSliceScatter) {
      follow_inputs(op.inputs, op.outputs);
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
      facts_[op.outputs[0]].is_part = facts_[op.inputs[0]].is_part || op.name == ops::kSlice || op.name == ops::kExpand;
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
