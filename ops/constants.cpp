#include "ops/constants.h"

#include <algorithm>
#include <map>

#include "base/disjoint_sets.h"
#include "ops/definition.h"

namespace meshwright {
namespace {

bool is_foldable(const Plan& plan, const Op& op) {
  auto is_plain = [&](BufferId id) {
    return id == kNoValue || (!plan.buffers[id].micro_batch && plan.buffers[id].block >= 0);
  };
  return is_built_in(op.name) && !draws(op) && !op.outputs.empty() && std::ranges::all_of(op.outputs, is_plain);
}

struct Group {
  std::vector<int> positions;
  int kernels = 0;
  int64_t kept_bytes = 0;
};

}  // namespace

Constants::Constants(const Plan& plan, const Stage& stage) : group_of(stage.instructions.size(), -1) {
  auto compute_at = [&](int position) { return std::get_if<Compute>(&stage.instructions[position].action); };
  std::map<BufferId, int> makers;
  std::vector<int> found;
  DisjointSets sets;
  for (int position = 0; position < std::ssize(stage.instructions); ++position) {
    sets.add();
    const Compute* compute = compute_at(position);
    auto is_constant = [&](BufferId id) { return id == kNoValue || makers.contains(id); };
    const bool folds =
        compute != nullptr && std::ranges::all_of(compute->op.inputs, is_constant) && is_foldable(plan, compute->op);
    for (const BufferId id : stage.instructions[position].reads()) {
      if (!makers.contains(id)) continue;
      if (folds) sets.unite(makers[id], position);
      if (!folds) needed.insert(id);
    }
    if (!folds) continue;
    found.push_back(position);
    for (const BufferId id : stage.instructions[position].writes()) makers[id] = position;
  }
  for (const Binding& output : plan.outputs) {
    if (makers.contains(output.buffer)) needed.insert(output.buffer);
  }

  std::map<int, Group> groups;
  for (auto position = found.rbegin(); position != found.rend(); ++position) {
    const Compute& compute = *compute_at(*position);
    Group& group = groups[sets.find(*position)];
    group.positions.push_back(*position);
    group.kernels += compute.view ? 0 : 1;
    for (const BufferId id : compute.op.outputs) {
      if (!needed.contains(id)) continue;
      if (compute.view) needed.insert(compute.op.inputs.at(0));
      if (!compute.view) group.kept_bytes += plan.buffers[id].largest_bytes(plan.micro_batches);
    }
  }
  int64_t room = kMostBytes;
  for (const auto& [root, group] : groups) {
    // One op without inputs is a fill or a count, which is as quick as a copy.
    if (group.kernels < 2 || group.kept_bytes > room) continue;
    room -= group.kept_bytes;
    std::vector<int>& slots = scalars.emplace_back();
    for (const int position : group.positions) {
      group_of[position] = static_cast<int>(scalars.size() - 1);
      for (const Arg& arg : compute_at(position)->op.args) {
        if (const auto* scalar = std::get_if<ScalarInput>(&arg)) slots.push_back(scalar->slot);
      }
    }
  }
}

}  // namespace meshwright
