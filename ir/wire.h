#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "ir/graph.h"
#include "ir/plan.h"

namespace meshwright {

namespace wire {
struct PlacementT;
struct Scalar;
struct TypeT;
}  // namespace wire

constexpr int kWireVersion = 5;

using Bytes = std::vector<std::byte>;

Bytes encode(const Graph& graph);
// With only the one stage, which is all that its ranks need.
Bytes encode(const Plan& plan, size_t stage);
// Both throw on bytes that are damaged or of another version.
Graph decode_graph(std::span<const std::byte> bytes);
Plan decode_plan(std::span<const std::byte> bytes);

wire::TypeT to_wire(const TensorType& type);
TensorType from_wire(const wire::TypeT& type);
wire::PlacementT to_wire(const Placement& placement);
Placement from_wire(const wire::PlacementT& placement);
std::vector<wire::Scalar> to_wire(const std::vector<Scalar>& scalars);
std::vector<Scalar> from_wire(const std::vector<wire::Scalar>& scalars);

}  // namespace meshwright
