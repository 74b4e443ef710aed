#include "worker/constant_cache.h"

#include <algorithm>
#include <cmath>

namespace meshwright {
namespace {

// Zero has a sign, and the parts of a complex number are not worth the trouble.
bool is_same(const Scalar& a, const Scalar& b) {
  if (a != b || std::holds_alternative<std::complex<double>>(a)) return false;
  return !std::holds_alternative<double>(a) || std::signbit(std::get<double>(a)) == std::signbit(std::get<double>(b));
}

std::span<std::byte> memory_of(const at::Tensor& dense) {
  return {static_cast<std::byte*>(dense.data_ptr()), dense.nbytes()};
}

}  // namespace

ConstantCache::Action ConstantCache::fold(int position, const Compute& compute, const std::vector<Slot*>& results,
                                          Action action) {
  if (constants_.group_of[position] < 0) return action;
  std::vector<std::pair<Slot*, std::vector<std::byte>>> copies;
  for (size_t index = 0; index < results.size(); ++index) {
    if (constants_.needed.contains(compute.op.outputs[index])) copies.emplace_back(results[index], 0);
  }
  if (compute.view && !copies.empty()) return action;
  return
      [&group = groups_[constants_.group_of[position]], action = std::move(action), copies](Scalars scalars) mutable {
        if (!group.is_kept) action(scalars);
        for (auto& [slot, copy] : copies) {
          const std::span<std::byte> memory = memory_of(group.is_kept ? slot->make() : slot->tensor);
          if (group.is_kept) std::ranges::copy(copy, memory.begin());
          if (!group.is_kept) copy.assign(memory.begin(), memory.end());
        }
      };
}

void ConstantCache::begin_run(Scalars scalars) {
  for (size_t index = 0; index < groups_.size(); ++index) {
    std::vector<Scalar> given;
    for (const int slot : constants_.scalars[index]) given.push_back(scalars[slot]);
    Group& group = groups_[index];
    group.is_kept = group.is_kept && std::ranges::equal(given, group.scalars, is_same);
    group.scalars = std::move(given);
  }
}

void ConstantCache::end_run() {
  for (Group& group : groups_) group.is_kept = true;
}

void ConstantCache::forget() {
  for (Group& group : groups_) group.is_kept = false;
}

}  // namespace meshwright
