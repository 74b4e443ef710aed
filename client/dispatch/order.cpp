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

SizedRun::SizedRun(const Order& order, const KnownPlan& known)
    : program(order.sizes.empty() ? *order.program : own_program_), plan(order.sizes.empty() ? known : own_plan_) {
  if (order.sizes.empty()) return;
  own_program_ = {
      .segment = order.program->segment, .inputs = order.program->inputs, .outputs = order.program->outputs};
  own_plan_ = {.inputs = known.inputs, .outputs = known.outputs};
  Numbers shapes;
  for (auto* ports : {&own_program_.inputs, &own_program_.outputs}) {
    for (Program::Port& port : *ports) shapes.add(port.type.shape);
  }
  order.program->port_sizing.apply(order.sizes, shapes);
  known.sizing.apply(order.sizes, Numbers(own_plan_.inputs, own_plan_.outputs));
}

}  // namespace meshwright
