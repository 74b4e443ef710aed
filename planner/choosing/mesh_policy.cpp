#include "planner/choosing/mesh_policy.h"

#include <algorithm>
#include <utility>

#include "ops/rule.h"

namespace meshwright {
namespace {

// Steps whose work differs by less than this factor share a mesh, so that changing shapes do not move the weights.
constexpr double kSimilarWork = 4;

}  // namespace

StepProfile profile_of(const std::vector<StepSegment>& segments, const Rates& rates) {
  StepProfile profile;
  bool forward = false;
  bool backward = false;
  bool updates = false;
  bool past_backward = false;
  for (const StepSegment& segment : segments) {
    const double work_before = profile.work_seconds;
    for (const Op& op : segment.graph->ops) {
      if (op.inputs.size() < 2) continue;  // Work takes two operands, and a rule takes time to find.
      const std::optional<Rule> rule = find_rule(*segment.graph, op);
      if (!rule || rule->flops == 0) continue;
      profile.work_seconds += static_cast<double>(segment.runs) * static_cast<double>(rule->flops) / rates.matmul_flops;
      (op.backward ? backward : forward) = true;
    }
    if (profile.work_seconds > work_before || std::ranges::any_of(segment.graph->inputs, &GraphInput::weight)) {
      ++profile.weighty_segments;
    }
    // A weight that the segment only initialises is made before its backward pass.
    std::vector<bool> late(segment.graph->values.size());
    for (const Op& op : segment.graph->ops) {
      past_backward = past_backward || op.backward;
      for (const ValueId value : op.outputs) {
        if (value != kNoValue) late[value] = past_backward;
      }
    }
    updates = updates || std::ranges::any_of(segment.graph->outputs,
                                             [&](auto& output) { return output.weight && late[output.value]; });
  }
  profile.updates = updates;
  profile.trains = forward && backward && updates;
  return profile;
}

// The mesh that holds most of the weights, or without weights most of the inputs.
std::optional<KeptMesh> MeshPolicy::mesh_under(const Step& step, bool has_work) const {
  const bool by_weights =
      std::ranges::any_of(step.slots, [](const Step::Slot& slot) { return slot.weight && slot.read; });
  std::map<Mesh, int64_t> by_mesh;
  std::map<std::vector<int>, int64_t> by_axes;
  for (const Step::Slot& slot : step.slots) {
    if (by_weights ? !slot.weight : !slot.now.resident()) continue;
    const int64_t bytes = step.graph.values[step.graph.ops[slot.first_port].outputs[0]].bytes();
    by_mesh[slot.now.mesh] += bytes;
    by_axes[slot.now.mesh.axes] += bytes;
  }
  auto held_by = [&](const KeptMesh& kept) {
    int64_t held = 0;
    for (const auto& [mesh, bytes] : by_mesh) held += kept.candidate.stage_on(mesh) ? bytes : 0;
    return held;
  };
  const auto most = std::ranges::max_element(by_axes, {}, [](const auto& entry) { return entry.second; });
  std::vector<int> axes = most == by_axes.end() ? std::vector<int>() : most->first;
  const auto known = std::ranges::max_element(meshes_, {}, held_by);
  if (!axes.empty() && known != meshes_.end() && held_by(*known) >= most->second) return *known;
  if (has_work) return std::nullopt;
  // Without work there is nothing to choose a mesh by.
  if (axes.empty() && !meshes_.empty()) {
    const Candidate& latest = meshes_.front().candidate;
    return KeptMesh{{.axes = latest.axes,
                     .roles = std::vector(latest.axes.size(), Role::kMixed),
                     .stages = latest.stages,
                     .narrow_stages = latest.narrow_stages,
                     .narrow_axis = latest.narrow_axis}};
  }
  if (axes.empty() || ranks_ % Mesh{axes}.ranks() != 0) axes = {ranks_};
  return KeptMesh{{axes, std::vector(axes.size(), Role::kMixed), ranks_ / Mesh{axes}.ranks()}};
}

MeshPolicy::Verdict MeshPolicy::judge(const Step& step, const StepProfile& profile, bool repeats) {
  std::optional<KeptMesh> kept = mesh_under(step, profile.work_seconds > 0);
  const bool had_one = kept.has_value();
  if (kept && kept->candidate.alone && profile.work_seconds > kSimilarWork * kept->work_seconds) kept.reset();
  if (kept && profile.trains) {
    const double ratio = profile.work_seconds / kept->trained_seconds;
    // The last of a loop of backward passes knows less than it seems to: the others use the weights too.
    if (repeats ? ratio > kSimilarWork || ratio < 1 / kSimilarWork : !kept->saw_gradients) kept.reset();
  }
  // A question about the inputs, such as whether a mask is all ones, is a segment too, but has nothing to agree on.
  if (repeats && kept && profile.weighty_segments <= 1) return {.needs_no_plan = true};
  for (const Module& module : step.graph.modules) {
    if (module.stage < 0 || profile.work_seconds == 0) continue;
    if (std::exchange(module_stages_.try_emplace(module.path, -1).first->second, module.stage) != module.stage)
      kept.reset();
  }
  return {kept, had_one && !kept};
}

void MeshPolicy::keep(KeptMesh mesh) {
  mesh.candidate.micro_batches = 1;
  mesh.candidate.chunked = false;
  std::erase_if(meshes_, [&](const KeptMesh& each) { return each.candidate.has_meshes_of(mesh.candidate); });
  meshes_.insert(meshes_.begin(), std::move(mesh));
}

}  // namespace meshwright
