#include "planner/packing.h"

#include <algorithm>
#include <numeric>

#include "planner/packing/skyline.h"

namespace meshwright {

int64_t live_peak(std::span<const Tenant> tenants) { return packing::Problem(tenants).peak; }

Packing pack(std::span<const Tenant> tenants) {
  const packing::Problem problem(tenants);
  std::vector<int> order(problem.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(),
                           [&](int id) { return std::pair(problem.blocks[id].length(), problem.blocks[id].bytes); });
  packing::Waiting waiting(problem);
  return problem.packing_of(fill_skyline(problem, order, waiting));
}

Packing compress(std::span<const Tenant>, Packing start, int64_t, double) { return start; }

}  // namespace meshwright
