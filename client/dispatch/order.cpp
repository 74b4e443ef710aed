#include "client/dispatch/order.h"

#include <algorithm>

namespace meshwright {

bool Program::ends_step() const { return segment >= 0 && std::ranges::any_of(outputs, &Port::weight); }

int64_t KnownPlan::peak_bytes(const std::vector<int64_t>& held_bytes) const {
  int64_t peak = 0;
  for (size_t rank = 0; rank < held_bytes.size(); ++rank)
    peak = std::max(peak, memory_limit - spare_bytes[rank] + held_bytes[rank]);
  return peak;
}

bool KnownPlan::leaves_room_for(const std::vector<int64_t>& held_bytes) const {
  return std::ranges::equal(held_bytes, spare_bytes, std::less_equal());
}

}  // namespace meshwright
