#pragma once

#include "comm/control/message.h"
#include "ir/hardware.h"
#include "ir/math_mode.h"
#include "ir/step_trace.h"

// The types of ir/ as they stand in messages.
namespace meshwright {

// For a field that is a table.
template <class Value>
auto wire_field(const Value& value) {
  return std::make_unique<decltype(to_wire(value))>(to_wire(value));
}

using WirePlacements = std::vector<std::unique_ptr<wire::PlacementT>>;
WirePlacements to_wire(const std::vector<Placement>& placements);
std::vector<Placement> from_wire(const WirePlacements& placements);

wire::HardwareT to_wire(const Hardware& hardware);
Hardware from_wire(const wire::HardwareT& flat);

std::unique_ptr<wire::MathMode> to_wire(const MathMode& math);
MathMode from_wire(const std::unique_ptr<wire::MathMode>& flat);

wire::MoveRequestT to_wire(const std::vector<Move>& moves);
std::vector<Move> from_wire(const wire::MoveRequestT& request);

wire::StepRequestT to_wire(const StepTrace& trace);
StepTrace from_wire(const wire::StepRequestT& request);

}  // namespace meshwright
