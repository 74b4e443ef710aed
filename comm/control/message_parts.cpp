#include "comm/control/message_parts.h"

namespace meshwright {
namespace {

constexpr std::array kLinks = {&Hardware::within_node, &Hardware::between_nodes, &Hardware::from_script};
constexpr std::array kLinkFigures = {&Link::latency_seconds, &Link::bytes_per_second, &Link::overlap};

}  // namespace

WirePlacements to_wire(const std::vector<Placement>& placements) {
  WirePlacements flat;
  for (const Placement& placement : placements) flat.push_back(std::make_unique<wire::PlacementT>(to_wire(placement)));
  return flat;
}

std::vector<Placement> from_wire(const WirePlacements& placements) {
  std::vector<Placement> plain;
  for (const auto& placement : placements) plain.push_back(from_wire(*placement));
  return plain;
}

wire::HardwareT to_wire(const Hardware& hardware) {
  wire::HardwareT flat;
  flat.nodes = hardware.nodes;
  flat.devices_per_node = hardware.devices_per_node;
  flat.memory_bytes = hardware.memory_bytes;
  for (const NamedRate& each : kRates) flat.rates.push_back(hardware.per_second.*each.rate);
  for (const auto link : kLinks) {
    for (const auto figure : kLinkFigures) flat.links.push_back(hardware.*link.*figure);
  }
  return flat;
}

Hardware from_wire(const wire::HardwareT& flat) {
  require(flat.rates.size() == kRates.size() && flat.links.size() == kLinks.size() * kLinkFigures.size() &&
              flat.nodes > 0 && flat.devices_per_node > 0,
          "the hardware's description is malformed");
  Hardware hardware{flat.nodes, flat.devices_per_node, flat.memory_bytes};
  auto rate = flat.rates.begin();
  for (const NamedRate& each : kRates) hardware.per_second.*each.rate = *rate++;
  auto number = flat.links.begin();
  for (const auto link : kLinks) {
    for (const auto figure : kLinkFigures) hardware.*link.*figure = *number++;
  }
  return hardware;
}

std::unique_ptr<wire::MathMode> to_wire(const MathMode& math) {
  return std::make_unique<wire::MathMode>(math.tf32_matmuls, math.tf32_convolutions, math.narrow_half_sums,
                                          math.narrow_bfloat_sums, math.times_convolutions, math.deterministic,
                                          static_cast<uint8_t>(math.algorithms));
}

MathMode from_wire(const std::unique_ptr<wire::MathMode>& flat) {
  if (!flat) return {};
  return {flat->tf32_matmuls(),
          flat->tf32_convolutions(),
          flat->narrow_half_sums(),
          flat->narrow_bfloat_sums(),
          flat->times_convolutions(),
          flat->deterministic(),
          static_cast<Determinism>(flat->algorithms())};
}

wire::MoveRequestT to_wire(const std::vector<Move>& moves) {
  wire::MoveRequestT request;
  for (const Move& move : moves) {
    wire::MoveT& flat = *request.moves.emplace_back(std::make_unique<wire::MoveT>());
    flat.type = std::make_unique<wire::TypeT>();
    flat.type->dtype = static_cast<uint8_t>(move.type.dtype);
    flat.type->shape = move.type.shape;
    flat.from = std::make_unique<wire::PlacementT>(to_wire(move.from));
    flat.to = std::make_unique<wire::PlacementT>(to_wire(move.to));
    flat.weight = move.weight;
  }
  return request;
}

std::vector<Move> from_wire(const wire::MoveRequestT& request) {
  std::vector<Move> moves;
  for (const auto& flat : request.moves) {
    require(flat->type && flat->from && flat->to, "a move is malformed");
    moves.push_back({{static_cast<DType>(flat->type->dtype), flat->type->shape},
                     from_wire(*flat->from),
                     from_wire(*flat->to),
                     flat->weight});
  }
  return moves;
}

wire::StepRequestT to_wire(const StepTrace& trace) {
  wire::StepRequestT request;
  for (const auto& [segment, runs, plan] : trace.segments) request.segments.emplace_back(segment, runs, plan);
  for (const auto& [from, to] : trace.links)
    request.links.emplace_back(from.segment, to.segment, from.index, to.index, from.is_output);
  request.held_bytes = trace.held_bytes;
  return request;
}

StepTrace from_wire(const wire::StepRequestT& request) {
  StepTrace trace{.held_bytes = request.held_bytes};
  for (const wire::StepEntry& entry : request.segments)
    trace.segments.push_back({entry.segment(), entry.runs(), entry.plan()});
  for (const wire::StepLink& link : request.links) {
    trace.links.push_back(
        {{link.from_segment(), link.from_index(), link.from_output()}, {link.to_segment(), link.to_index()}});
  }
  return trace;
}

}  // namespace meshwright
