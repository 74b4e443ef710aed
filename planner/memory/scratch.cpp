#include "planner/memory/scratch.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "base/overloaded.h"
#include "ir/channels_last.h"
#include "ir/scratch_answers.h"
#include "ops/costs.h"
#include "ops/definition.h"
#include "ops/layouts.h"
#include "ops/offloading.h"
#include "ops/routing.h"

namespace meshwright {
namespace {

// Whether a rank's part under `state` may lie in several stretches of the piece that it is cut from.
bool is_scattered(const Buffer& whole, const Sbp& state, int micro_batches) {
  auto interferes = [&](const Sbp& other) { return other.is_split() && other.dim == state.dim && other != state; };
  const Shape shape = whole.largest_shape(micro_batches);
  return state.outer * product(std::span(shape).first(state.dim)) > 1 ||
         std::ranges::any_of(whole.layout, interferes) ||
         (whole.micro_batch && whole.micro_batch->is_split() && whole.micro_batch->dim == state.dim);
}

bool is_even(const Buffer& buffer, int micro_batches) {
  int64_t bytes =
      buffer.largest_bytes(micro_batches) * (buffer.micro_batch && buffer.micro_batch->is_split() ? micro_batches : 1);
  for (size_t axis = 0; axis < buffer.layout.size(); ++axis)
    bytes *= buffer.layout[axis].is_split() ? buffer.mesh.axes[axis] : 1;
  return bytes == buffer.type.bytes();
}

int64_t conversion_scratch(const Boxing& boxing, const Buffer& from, const Buffer& to, int micro_batches) {
  const int64_t before = from.largest_bytes(micro_batches);
  const int64_t after = to.largest_bytes(micro_batches);
  const int64_t ranks =
      boxing.kind == BoxingKind::kSend ? std::max(from.mesh.ranks(), to.mesh.ranks()) : from.mesh.axes[boxing.axis];
  const int64_t peers = ranks - 1;
  // `needed` at any size, and up to `if_small` where a rank's parts, of which it has up to `parts`, are small.
  auto bound = [&](int64_t needed, int64_t if_small, int64_t part, int64_t parts) {
    const bool may_be_small =
        part < Boxing::kPackedBelow || !is_even(from, micro_batches) || !is_even(to, micro_batches);
    const int64_t most = may_be_small ? std::min(if_small, needed + parts * Boxing::kPackedBelow) : needed;
    return most == 0 ? 0 : most + (parts + 1) * Boxing::kPackingAlignment;
  };
  if (boxing.joins_stages() && from.mesh.axes == to.mesh.axes) return bound(0, before, before, 1);
  if (boxing.joins_stages()) {
    // Where the sender's stage is the narrower, it supplies a copy to two ranks.
    const int64_t most = std::max(2 * before, after);
    return bound(most, most, 0, 2 * ranks);
  }
  switch (boxing.kind) {
    case BoxingKind::kAllGather:
      return bound(is_scattered(to, from.layout[boxing.axis], micro_batches) ? peers * before : 0, 2 * peers * before,
                   before, 2 * peers);
    case BoxingKind::kReduceScatter:
      return bound(peers * after + (is_scattered(from, to.layout[boxing.axis], micro_batches) ? before : 0),
                   peers * after + before, after, 2 * peers);
    case BoxingKind::kAllReduce: {
      const int64_t item = item_size(from.type.dtype);
      const bool whole = before < Boxing::kPackedBelow || !is_even(from, micro_batches);
      const int64_t share = (before / item + peers) / ranks * item;
      return bound(peers * share, std::max(whole ? 2 * peers * before : 0, 4 * peers * share), share - item, 4 * peers);
    }
    case BoxingKind::kAllToAll:
      return bound(before + after, before + after, 0, 2 * peers);
    case BoxingKind::kSend: {
      int64_t copies = 1;
      for (size_t axis = 0; axis < to.layout.size(); ++axis)
        copies *= to.layout[axis].is_split() ? 1 : to.mesh.axes[axis];
      return bound(copies * before + after, copies * before + after, 0, 2 * ranks);
    }
    default:
      return 0;
  }
}

// Where the transport's collectives do the work, in slots of one size.
int64_t collective_scratch(const Boxing& boxing, const Buffer& from, const Buffer& to, int micro_batches) {
  const int64_t in_exchanges = conversion_scratch(boxing, from, to, micro_batches);
  if (boxing.kind == BoxingKind::kSend || boxing.kind == BoxingKind::kAllToAll) return in_exchanges;
  const bool gathers = boxing.kind == BoxingKind::kAllGather;
  const bool has_parts = boxing.kind != BoxingKind::kAllReduce;
  const Buffer& part = gathers ? from : to;
  const int64_t ranks = from.mesh.axes[boxing.axis];
  const int64_t slots = (has_parts ? ranks : 1) * (part.largest_bytes(micro_batches) + Boxing::kPackingAlignment);
  if (ranks == 1) return in_exchanges;
  if (!gathers && (from.layout[boxing.axis].reduction != Reduction::kSum || !is_floating(from.type.dtype)))
    return ranks * slots <= Boxing::kMostGatheredTerms ? ranks * slots
                                                       : std::max(Boxing::kMostGatheredTerms, in_exchanges);
  const bool in_place = !has_parts || (is_even(from, micro_batches) && is_even(to, micro_batches) &&
                                       !is_scattered(gathers ? to : from, part.layout[boxing.axis], micro_batches));
  return in_place ? 0 : slots;
}

bool needs_none(const Compute& compute) { return compute.view || has(compute.op, Trait::kNoScratch); }

int64_t all_operand_bytes(const Plan& plan, const Op& op) {
  int64_t bytes = 0;
  for (const auto* operands : {&op.inputs, &op.outputs}) {
    for (const BufferId id : *operands)
      bytes += id == kNoValue ? 0 : plan.buffers[id].largest_bytes(plan.micro_batches);
  }
  return bytes;
}

// Everything that a kernel's need can depend on.
std::string key_of(const Plan& plan, const Op& op) {
  std::string key = op.name.text();
  auto add = [&](int64_t number) { key.append(reinterpret_cast<const char*>(&number), sizeof number); };
  auto add_all = [&](const Ints& numbers) {
    add(std::ssize(numbers));
    std::ranges::for_each(numbers, add);
  };
  for (const Arg& arg : op.args) {
    add(static_cast<int64_t>(arg.index()));
    std::visit(Overloaded{[&](bool flag) { add(flag ? 1 : 0); }, [&](int64_t whole) { add(whole); },
                          [&](double real) { add(std::bit_cast<int64_t>(real)); },
                          [&](const std::string& text) { key += text; }, add_all, [](const auto&) {}},
               arg);
  }
  for (const auto* operands : {&op.inputs, &op.outputs}) {
    for (const BufferId id : *operands) {
      add(id == kNoValue ? -1 : static_cast<int64_t>(plan.buffers[id].type.dtype));
      if (id == kNoValue) continue;
      add_all(plan.buffers[id].largest_shape(plan.micro_batches));
      add_all(plan.buffers[id].strides);
      add(!op.inputs.empty() && op.inputs[0] != kNoValue && plan.buffers[id].block == plan.buffers[op.inputs[0]].block
              ? 1
              : 0);
    }
  }
  return key;
}

}  // namespace

int64_t boxing_scratch_bytes(const Plan& plan, const Boxing& boxing, bool has_collectives) {
  int64_t bytes = 0;
  if (!communicates(boxing.kind) || crosses_tiers(boxing.kind)) return bytes;
  for (const Conversion& ends : boxing.conversions) {
    const auto [from, to] = as_stored(plan.buffers[ends.from], plan.buffers[ends.to]);
    bytes += (has_collectives ? collective_scratch : conversion_scratch)(boxing, from, to, plan.micro_batches);
  }
  return bytes;
}

int64_t ScratchTable::most_bytes(const Plan& plan, const Stage& stage) const {
  int64_t most = 0;
  const bool offloads = std::ranges::any_of(plan.buffers, &Buffer::offloaded);
  for (const Instruction& instruction : stage.instructions) {
    const auto* compute = std::get_if<Compute>(&instruction.action);
    // Before the run, the input may have to be copied to where it has room.
    if (compute != nullptr && ops::is<ops::Append>(compute->op))
      most = std::max(most, Block::aligned(plan.buffers[compute->op.outputs[0]].largest_bytes(1)));
    if (offloads) {
      const bool is_lazy =
          std::ranges::any_of(instruction.reads(), [&](BufferId id) { return ops::may_be_lazy(plan.buffers[id]); });
      const bool works_there = compute != nullptr && ops::has_offloaded_operands(plan, compute->op);
      most = std::max(most, (is_lazy ? ops::kRecipeScratchBytes : 0) +
                                (works_there ? ops::scratch_for_offloaded(plan, compute->op) : 0));
      if (works_there) continue;
    }
    if (compute == nullptr || needs_none(*compute)) continue;
    const auto known = measured_.empty() ? measured_.end() : measured_.find(key_of(plan, compute->op));
    const int64_t kernel = known == measured_.end() ? estimate_scratch(plan, compute->op) : known->second.bytes;
    most = std::max(most, kernel + ops::routing_scratch(plan, compute->op));
  }
  return most;
}

bool ScratchTable::learn(const Plan& plan, const MeasureScratch& measure_scratch, int64_t memory_limit) {
  // A script may use new shapes without end.
  constexpr size_t kMostKept = 100'000;
  if (measured_.size() > kMostKept) measured_.clear();
  bool learnt = false;
  for (const Stage& stage : plan.stages) {
    Plan unknown{.micro_batches = plan.micro_batches, .stages = {{stage.mesh}}};
    std::vector<std::pair<Need*, const Op*>> entries;
    for (const Instruction& instruction : stage.instructions) {
      const auto* compute = std::get_if<Compute>(&instruction.action);
      if (compute == nullptr || needs_none(*compute) || ops::has_offloaded_operands(plan, compute->op)) continue;
      Need& need =
          measured_.try_emplace(key_of(plan, compute->op), Need{estimate_scratch(plan, compute->op)}).first->second;
      if (!std::exchange(need.is_guess, false)) continue;
      entries.emplace_back(&need, &compute->op);
      Compute copy = *compute;
      for (auto* operands : {&copy.op.inputs, &copy.op.outputs}) {
        for (BufferId& id : *operands) {
          if (id == kNoValue) continue;
          unknown.buffers.push_back(plan.buffers[id]);
          id = static_cast<BufferId>(unknown.buffers.size() - 1);
        }
      }
      unknown.stages[0].instructions.push_back({std::move(copy)});
    }
    if (entries.empty()) continue;
    const std::vector<int64_t> found = measure_scratch(unknown, memory_limit);
    for (size_t index = 0; index < entries.size(); ++index) {
      const auto [need, op] = entries[index];
      int64_t bytes = found.at(index);
      need->is_guess = bytes <= scratch_answers::kNoRoom;
      if (need->is_guess) bytes = std::max(need->bytes, scratch_answers::least_bytes_in(bytes));
      // As a factorisation does. Few kernels need more than two copies of everything.
      if (bytes == scratch_answers::kRefusesZeros) bytes = 2 * all_operand_bytes(plan, *op);
      learnt = std::exchange(need->bytes, bytes) != bytes || learnt;
    }
  }
  return learnt;
}

}  // namespace meshwright
