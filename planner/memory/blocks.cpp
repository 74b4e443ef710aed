#include "planner/memory/blocks.h"

#include <algorithm>
#include <map>

#include "ir/strides.h"
#include "ops/batched.h"
#include "ops/fused.h"
#include "ops/layouts.h"
#include "planner/memory/folding.h"
#include "planner/memory/scratch.h"

namespace meshwright {
namespace {

class BlockAssigner {
 public:
  BlockAssigner(Plan& plan, Stage& stage, const BlockHints& hints) : plan_(plan), stage_(stage), hints_(hints) {}

  std::vector<Allocation> run() {
    for (size_t index = 0; index < hints_.born.size(); ++index) born_[plan_.outputs[index].buffer] = hints_.born[index];
    for (int index = 0; index < std::ssize(plan_.inputs); ++index) {
      const BufferId id = plan_.inputs[index].buffer;
      if (!is_here(id)) continue;
      take_new_block(id, 0);
      stage_.blocks.back().input = index;
    }
    for (int position = 0; position < std::ssize(stage_.instructions); ++position) visit(position);

    Folding folding(stage_, plan_.micro_batches);
    std::vector<Allocation> allocations;
    for (size_t number = 0; number < uses_.size(); ++number) {
      Block& block = stage_.blocks[number];
      const Folding::Extent extent = folding.extent_of(uses_[number].life);
      block.copies = extent.copies;
      allocations.push_back({extent.lower, extent.upper, block.input < 0 ? block.copies * block.bytes : 0});
    }
    for (const Binding& output : plan_.outputs) {
      if (born_[output.buffer] && is_here(output.buffer)) allocations[buffer(output.buffer).block].lower = 0;
    }
    inherit_inputs(allocations);
    return allocations;
  }

 private:
  struct Use {
    Life life;
    int holders = 0;
  };

  Buffer& buffer(BufferId id) { return plan_.buffers[id]; }
  bool is_here(BufferId id) {
    return id != kNoValue && stage_.mesh.contains(buffer(id).mesh.first) && !buffer(id).offloaded;
  }

  int add_block(int64_t bytes, Life life) {
    stage_.blocks.push_back({Block::aligned(bytes)});
    uses_.push_back({life});
    return static_cast<int>(uses_.size() - 1);
  }
  void hold(BufferId id, int block) { ++uses_[buffer(id).block = block].holders; }
  void take_new_block(BufferId id, int position, Life::Kind shared = Life::Kind::kOnce) {
    hold(id, add_block(buffer(id).largest_bytes(plan_.micro_batches),
                       {position, buffer(id).micro_batch ? Life::Kind::kEachMicroBatch : shared}));
  }

  // Element for element, with nothing else in the block and no other operand on it.
  bool may_overwrite(const Instruction& instruction, const Op& op, BufferId input, BufferId output) {
    if (!is_here(input) || !is_here(output) || std::ranges::count(instruction.dying, input) == 0) return false;
    if (std::ranges::count(op.inputs, input) != 1) return false;
    const Buffer& old = buffer(input);
    const Buffer& made = buffer(output);
    const Use& use = uses_[old.block];
    if (use.holders != 1 || use.life.sent_at >= 0) return false;
    if (old.type.shape != made.type.shape || item_size(old.type.dtype) != item_size(made.type.dtype)) return false;
    const Shape shape = made.largest_shape(plan_.micro_batches);
    return old.layout == made.layout && old.micro_batch == made.micro_batch &&
           (use.life.kind == Life::Kind::kEachMicroBatch) == made.micro_batch.has_value() && !partial_[input] &&
           same_strides(shape, old.strides, made.strides);
  }

  // First each result takes the operand that the script wrote it over. The others may then take any that is left.
  void place_results(const Instruction& instruction, const Op& op, int position) {
    auto overwrite = [&](BufferId input, BufferId output) {
      if (buffer(output).block < 0 && may_overwrite(instruction, op, input, output)) hold(output, buffer(input).block);
    };
    if (overwrites_first_input(op) && !op.inputs.empty() && op.outputs.at(0) != kNoValue)
      overwrite(op.inputs[0], op.outputs[0]);
    for (const BufferId output : op.outputs) {
      const auto old = hints_.replaces.find(output);
      if (old != hints_.replaces.end()) overwrite(old->second, output);
    }
    if (const auto batch = ops::as<ops::Batched>(op); batch && batch->kind() == ops::Batched::Kind::kAdd) {
      for (const Op& member : batch->members()) overwrite(member.inputs[0], member.outputs[0]);
    }
    const std::optional<ops::Fused> fused = ops::as<ops::Fused>(op);
    for (int64_t member = 0; fused && member < fused->members(); ++member) {
      for (const BufferId output : fused->share(fused->elementwise(), member)) {
        if (born_[output]) continue;
        for (const BufferId input : fused->share(op.inputs, member)) overwrite(input, output);
      }
    }
    for (const BufferId output : op.outputs) {
      if (!is_here(output) || buffer(output).block >= 0) continue;
      take_new_block(output, position, has(op, Trait::kAccumulates) ? Life::Kind::kAccumulator : Life::Kind::kOnce);
    }
  }

  void place_results(Boxing& boxing, int position) {
    const bool each_micro_batch = buffer(boxing.conversions[0].to).micro_batch.has_value();
    const int sent_at = boxing.window > 0 && is_here(boxing.conversions[0].from) ? position : -1;
    for (const auto& [from, to] : boxing.conversions) {
      if (is_here(to)) take_new_block(to, position);
      if (sent_at < 0) continue;
      Life& life = uses_[buffer(from).block].life;
      life.sent_at = sent_at;
      life.window = std::max(life.window, boxing.window);
    }
    if (const int64_t bytes = boxing_scratch_bytes(plan_, boxing, hints_.has_collectives); bytes > 0) {
      const Life::Kind kind = each_micro_batch ? Life::Kind::kEachMicroBatch : Life::Kind::kOnce;
      boxing.scratch_block = add_block(bytes, {position, kind, position, sent_at, sent_at < 0 ? 0 : boxing.window});
    }
  }

  void visit(int position) {
    Instruction& instruction = stage_.instructions[position];
    if (const auto* compute = std::get_if<Compute>(&instruction.action); compute != nullptr && compute->view) {
      const Op& op = compute->op;
      hold(op.outputs[0], buffer(op.inputs[0]).block);
      partial_[op.outputs[0]] = partial_[op.inputs[0]] || ops::shows_part(op);
      if (ops::is<ops::Append>(op))
        stage_.blocks[buffer(op.inputs[0]).block].bytes = Block::aligned(buffer(op.outputs[0]).largest_bytes(1));
    } else if (compute != nullptr) {
      place_results(instruction, compute->op, position);
    } else if (auto* boxing = std::get_if<Boxing>(&instruction.action)) {
      place_results(*boxing, position);
    } else {
      const int block =
          std::get<Boxing>(stage_.instructions[std::get<Wait>(instruction.action).instruction].action).scratch_block;
      if (block >= 0) uses_[block].life.death = position;
    }
    for (const BufferId id : instruction.dying) {
      if (!is_here(id)) continue;
      Use& use = uses_[buffer(id).block];
      if (--use.holders == 0) use.life.death = position;
    }
  }

  void inherit_inputs(std::vector<Allocation>& allocations) {
    using Kind = std::pair<TensorType, Placement>;
    std::map<Kind, std::multimap<int64_t, int>> dead;
    for (const Binding& input : plan_.inputs) {
      if (!is_here(input.buffer)) continue;
      const Buffer& own = buffer(input.buffer);
      if (uses_[own.block].holders == 0)
        dead[{own.type, own.placement()}].emplace(allocations[own.block].upper, own.block);
    }
    std::multimap<int64_t, BufferId> heirs;
    for (const Binding& output : plan_.outputs) {
      if (!is_here(output.buffer) || stage_.blocks[buffer(output.buffer).block].input >= 0) continue;
      heirs.emplace(allocations[buffer(output.buffer).block].lower, output.buffer);
    }
    for (const auto& [birth, heir] : heirs) {
      const auto kind = dead.find({buffer(heir).type, buffer(heir).placement()});
      if (kind == dead.end() || kind->second.empty() || kind->second.begin()->first > birth) continue;
      stage_.blocks[buffer(heir).block].input =
          stage_.blocks[kind->second.extract(kind->second.begin()).mapped()].input;
      allocations[buffer(heir).block].bytes = 0;
    }
  }

  Plan& plan_;
  Stage& stage_;
  const BlockHints& hints_;
  std::vector<Use> uses_;  // By block.
  // By buffer.
  std::vector<bool> born_ = std::vector<bool>(plan_.buffers.size());
  std::vector<bool> partial_ = std::vector<bool>(plan_.buffers.size());  // A view that may not cover its block.
};

}  // namespace

std::vector<Allocation> assign_blocks(Plan& plan, Stage& stage, const BlockHints& hints) {
  return BlockAssigner(plan, stage, hints).run();
}

}  // namespace meshwright
