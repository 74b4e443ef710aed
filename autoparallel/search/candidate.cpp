#include "autoparallel/search/candidate.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <ranges>

#include "base/error.h"

namespace meshwright {

Mesh Candidate::mesh(int stage) const {
  Mesh mesh{axes};
  const int wide_before = std::min(stage, stages - narrow_stages);
  mesh.first = (wide_before * axes[0] + (stage - wide_before) * narrow_axis) * mesh.stride(0);
  if (narrow_stages > 0 && stage >= stages - narrow_stages) mesh.axes[0] = narrow_axis;
  return mesh;
}

std::optional<int> Candidate::stage_on(const Mesh& wanted) const {
  const auto all = std::views::iota(0, stages);
  const auto found = std::ranges::lower_bound(all, wanted.first, {}, [&](int stage) { return mesh(stage).first; });
  return found != all.end() && mesh(*found) == wanted ? std::optional(*found) : std::nullopt;
}

bool Candidate::has_meshes_of(const Candidate& other) const {
  return axes == other.axes && narrow_stages == other.narrow_stages && narrow_axis == other.narrow_axis;
}

int Candidate::data_ranks() const {
  int ranks = 1;
  for (size_t axis = 0; axis < axes.size(); ++axis)
    ranks *= roles[axis] == Role::kTensor || roles[axis] == Role::kContext ? 1 : axes[axis];
  return ranks;
}

std::string Candidate::name() const {
  constexpr std::array kRoles = {"data", "tensor", "mixed", "expert", "context"};
  std::vector<std::string> degrees;
  if (stages > 1 && !alone) degrees.push_back(concat("pipeline ", stages));
  for (size_t axis = 0; axis < axes.size(); ++axis) {
    if (axes[axis] > 1) degrees.push_back(concat(kRoles.at(static_cast<size_t>(roles[axis])), ' ', axes[axis]));
    if (axis == 0 && narrow_stages > 0) degrees.back() += concat(" or ", narrow_axis);
  }
  std::string text = degrees.empty() ? "one device" : join(degrees, " x ");
  if (micro_batches > 1) text += concat(", ", micro_batches, chunked ? " chunks" : " micro-batches");
  return zero ? concat(text, ", ZeRO-", *zero) : text;
}

std::vector<int> divisors_of(int number) {
  std::vector<int> divisors;
  for (int divisor = 1; divisor <= number; ++divisor) {
    if (number % divisor == 0) divisors.push_back(divisor);
  }
  return divisors;
}

std::vector<Candidate> list_meshes(const Hardware& hardware, const MeshNeeds& needs) {
  const int ranks = hardware.ranks() / needs.stages;
  std::vector<Candidate> found;
  auto offer = [&](int across, int within, int context, int tensor) {
    Candidate candidate{.stages = needs.stages};
    for (const auto& [size, role] : {std::pair(across, Role::kData),
                                     {within, needs.expert > 1 ? Role::kExpert : Role::kData},
                                     {context, Role::kContext},
                                     {tensor, Role::kTensor}}) {
      if (size == 1) continue;
      candidate.axes.push_back(size);
      candidate.roles.push_back(role);
    }
    if (needs.axes.value_or(candidate.axes.size()) != candidate.axes.size() && (hardware.ranks() > 1 || needs.axes > 1))
      return;
    if (candidate.axes.size() > kMostAxes) return;
    if (candidate.axes.empty()) candidate = {{1}, {Role::kMixed}, needs.stages};
    found.push_back(std::move(candidate));
  };
  const int context = needs.context.value_or(1);
  for (const int tensor : divisors_of(ranks / context)) {
    const int data = ranks / context / tensor;
    if (needs.data.value_or(data) != data || needs.tensor.value_or(tensor) != tensor) continue;
    if (needs.expert > 1) {
      if (data % *needs.expert == 0) offer(data / *needs.expert, *needs.expert, context, tensor);
      continue;
    }
    offer(data, 1, context, tensor);
    if (const auto filled = static_cast<int>(std::gcd(needs.long_rows, data));
        needs.long_rows > 0 && needs.long_rows < data && !needs.data && !needs.context)
      offer(filled, 1, data / filled, tensor);
    for (const int within : divisors_of(data)) {
      const bool fills_node = within * context * tensor == hardware.devices_per_node;
      if (within > 1 && within < data && (fills_node || needs.axes)) offer(data / within, within, context, tensor);
    }
  }
  return found;
}

std::vector<Candidate> list_unequal_meshes(const Hardware& hardware, const MeshNeeds& needs) {
  Hardware even = hardware;
  int& units = hardware.nodes > 1 ? even.nodes : even.devices_per_node;
  const int unit = hardware.ranks() / units;
  const int missing = (needs.stages - units % needs.stages) % needs.stages;
  if (missing == 0 || units < needs.stages || unit % needs.context.value_or(1) != 0) return {};
  units += missing;
  std::vector<Candidate> found = list_meshes(even, needs);
  std::erase_if(
      found, [&](const Candidate& each) { return each.roles[0] != Role::kData || unit % each.mesh().stride(0) != 0; });
  for (Candidate& each : found) {
    each.narrow_axis = each.axes[0] - unit / each.mesh().stride(0);
    each.narrow_stages = missing;
  }
  return found;
}

}  // namespace meshwright
