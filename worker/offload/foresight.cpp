#include "worker/offload/foresight.h"

#include <ranges>

#include "ops/indexing.h"
#include "ops/layouts.h"

namespace meshwright {
namespace {

using ops::RowAccess;

// How a stage's buffers come about on one rank.
class Origins {
 public:
  Origins(const Plan& plan, const Stage& stage, int rank) : plan_(plan), seat_{rank, 0, plan.micro_batches} {
    for (size_t index = 0; index < plan.inputs.size(); ++index) inputs[plan.inputs[index].buffer] = index;
    for (const Instruction& instruction : stage.instructions) {
      if (const auto* boxing = std::get_if<Boxing>(&instruction.action)) {
        for (const auto& [from, to] : boxing->conversions) {
          if (plan.buffers[from].piece(seat_) == plan.buffers[to].piece(seat_)) sources_[to] = {from};
        }
      } else if (const auto* compute = std::get_if<Compute>(&instruction.action)) {
        const Op& op = compute->op;
        const bool views =
            compute->view && (ops::is<ops::Reshape>(op) || ops::is<ops::Permute>(op) || ops::is<ops::Slice>(op));
        if (views || ops::is<ops::Copy>(op) || ops::is<ops::AddListedRows>(op))
          sources_[op.outputs[0]] = {op.inputs[0], views ? &op : nullptr};
      }
    }
  }

  // What the buffer is a view, a copy or a later version of. `views` gets the ops on the way, from the last.
  BufferId root_of(BufferId id, std::vector<const Op*>* views = nullptr) const {
    for (auto source = sources_.find(id); source != sources_.end(); source = sources_.find(id)) {
      if (views != nullptr && source->second.view != nullptr) views->push_back(source->second.view);
      id = source->second.buffer;
    }
    return id;
  }

  std::map<BufferId, size_t> inputs;

 private:
  struct Source {
    BufferId buffer = kNoValue;
    const Op* view = nullptr;
  };

  const Plan& plan_;
  Seat seat_;
  std::map<BufferId, Source> sources_;
};

}  // namespace

Foresight::Foresight(const Plan& plan, const Stage& stage, int rank, const Target& target) {
  const Origins origins(plan, stage, rank);
  const Seat seat{rank, 0, plan.micro_batches};
  std::vector<const Op*> lookups;
  std::multimap<BufferId, BufferId> updated_by_ids;
  for (const Instruction& instruction : stage.instructions) {
    const auto* compute = std::get_if<Compute>(&instruction.action);
    if (compute == nullptr || !ops::is<RowAccess>(compute->op)) continue;
    const Op& op = compute->op;
    const BufferId table = origins.root_of(op.inputs[RowAccess::kTable]);
    if (!plan.buffers[table].offloaded || !origins.inputs.contains(table) || compute->share(seat).idle) continue;
    const BufferId ids = origins.root_of(op.inputs[RowAccess::kIds]);
    if (ops::is<ops::Embedding>(op) && origins.inputs.contains(ids)) lookups.push_back(&op);
    if (ops::is<ops::AddListedRows>(op) && !origins.inputs.contains(ids)) updated_by_ids.emplace(ids, table);
  }
  for (const Op* op : lookups) {
    std::vector<const Op*> views;
    const BufferId table = origins.root_of(op->inputs[RowAccess::kTable]);
    Lookup lookup{origins.inputs.at(origins.root_of(op->inputs[RowAccess::kIds], &views)),
                  {},
                  {plan.buffers[table], 0, seat},
                  {origins.inputs.at(table)}};
    for (const Op* view : views | std::views::reverse)
      lookup.views.push_back(make_kernel({plan.buffers, *view, seat, target}));
    const auto update = std::ranges::find(updated_by_ids, table, [](const auto& entry) { return entry.second; });
    for (const auto& [ids, other] : updated_by_ids) {
      if (update != updated_by_ids.end() && ids == update->first && other != table)
        lookup.tables.push_back(origins.inputs.at(other));
    }
    for (const size_t input : lookup.tables) addresses_[input];
    lookups_.push_back(std::move(lookup));
  }
}

void Foresight::note_tables(const Tensors& inputs) {
  for (auto& [input, address] : addresses_) address = inputs[input].const_data_ptr();
}

void Foresight::prefetch(const Inputs& inputs, Offloader& offloader) const {
  for (const Lookup& lookup : lookups_) {
    Tensors ids = {inputs(lookup.ids)};
    if (!ids[0].defined()) continue;
    for (const Kernel& view : lookup.views) ids = view(ids, {});
    // An id that is out of range is for its own run to report.
    const at::Tensor rows = lookup.renumber(ids[0].to(at::kLong).clamp(0, lookup.renumber.size() - 1));
    for (const size_t table : lookup.tables)
      offloader.prefetch(addresses_.at(table), {rows.const_data_ptr<int64_t>(), static_cast<size_t>(rows.numel())});
  }
}

}  // namespace meshwright
