#include "launch/client/order.h"

#include <algorithm>

namespace meshwright {

bool Program::ends_step() const { return segment >= 0 && std::ranges::any_of(outputs, &Port::weight); }

bool KnownPlan::leaves_room_for(const std::vector<int64_t>& held_bytes) const {
  return std::ranges::equal(held_bytes, spare_bytes, std::less_equal());
}

}  // namespace meshwright
