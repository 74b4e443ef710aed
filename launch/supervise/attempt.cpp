#include "launch/supervise/attempt.h"

#include <algorithm>

#include "comm/control/message_parts.h"

namespace meshwright {

int64_t ranks_beside(const NodeConnections& connections, const Roster& roster, int node) {
  auto same_machine = [&](int other) { return connections.facts(other).machine == connections.facts(node).machine; };
  return std::ranges::count_if(roster.ids, same_machine) * roster.devices_per_node;
}

void Attempt::receive(int node, Message message) {
  if (message.kind() == wire::Body::Fence) {
    fences_[node].push_back(std::move(message.payload));
    finish_fence();
  } else if (const auto* need = message.as<wire::NeedHardwareT>(); need != nullptr && !math_) {
    math_ = from_wire(need->math);
    find_hardware();
  } else if (const auto* measured = message.as<wire::MeasuredT>()) {
    take_measurement(node, message.rank(), *measured);
  } else if (const auto* ready = message.as<wire::WorkersReadyT>()) {
    int64_t& memory = cluster_.counts.memory_bytes;
    if (ready->free_bytes >= 0) memory = ready_.empty() ? ready->free_bytes : std::min(memory, ready->free_bytes);
    ready_.insert(node);
    find_hardware();
  }
}

// A plan decides the order of sums, so for a script that wants the same bits in each job it rests on no timing.
void Attempt::find_hardware() {
  if (!math_ || !unready_nodes().empty()) return;
  if (cluster_.given) return tell_hardware(*cluster_.given);
  if (math_->algorithms != Determinism::kOff)
    return tell_hardware(typical_hardware(cluster_.counts, cluster_.has_gpus));
  const std::string precision = cluster_.has_gpus ? concat(math_->tf32_matmuls, math_->tf32_convolutions) : "";
  calibration_.emplace(cluster_.identity + precision, cluster_.counts, cluster_.loopback);
  if (const std::optional<Hardware> known = calibration_->known()) return tell_hardware(*known);
  measuring_since_ = std::chrono::steady_clock::now();
  measure();
}

void Attempt::tell_hardware(const Hardware& hardware) {
  const auto now = std::chrono::steady_clock::now();
  on_hardware_(hardware, std::chrono::duration<double>(now - measuring_since_.value_or(now)).count());
  connections_.send(roster_.ids[0], Message(to_wire(hardware)));
}

std::vector<Endpoint> Attempt::unready_nodes() const {
  std::vector<Endpoint> unready;
  for (const int node : roster_.ids) {
    if (!ready_.contains(node)) unready.push_back(connections_.endpoint(node));
  }
  return unready;
}

void Attempt::finish_fence() {
  if (std::ranges::any_of(roster_.ids, [&](int node) { return fences_[node].empty(); })) return;
  Bytes all_parts;
  for (const int node : roster_.ids) {
    const std::span<std::byte> part = fences_[node].front().bytes;
    all_parts.insert(all_parts.end(), part.begin(), part.end());
    fences_[node].pop_front();
  }
  const Blob payload = Blob::of(std::move(all_parts));
  for (const int node : roster_.ids) connections_.send(node, Message(wire::FenceT(), -1, payload));
}

void Attempt::measure() {
  wire::MeasureT order;
  order.nodes = static_cast<int>(roster_.nodes.size());
  order.links_only = calibration_.value().checks_links_only();
  order.math = to_wire(math_.value());
  for (const int node : roster_.ids) connections_.send(node, Message(order));
}

void Attempt::take_measurement(int node, int rank, const wire::MeasuredT& measured) {
  const double fair_share = std::min(1.0, static_cast<double>(connections_.facts(node).cores) /
                                              static_cast<double>(ranks_beside(connections_, roster_, node)));
  if (!calibration_.value().add(rank, from_wire(*measured.hardware), measured.core_share / fair_share)) return;
  const std::optional<Hardware> hardware = calibration_->known();
  hardware ? tell_hardware(*hardware) : measure();
}

}  // namespace meshwright
