#include "autoparallel/cost_model.h"

#include <algorithm>

namespace meshwright {

std::optional<BoxingKind> boxing_between(const Sbp& from, const Sbp& to, int ranks) {
  if (same_placement(from, to, ranks)) return std::nullopt;
  if (from.is_broadcast()) return to.is_split() ? BoxingKind::kSlice : BoxingKind::kMask;
  if (from.is_partial()) return to.is_split() ? BoxingKind::kReduceScatter : BoxingKind::kAllReduce;
  if (to.is_split()) return BoxingKind::kAllToAll;
  return to.is_broadcast() ? BoxingKind::kAllGather : BoxingKind::kPad;
}

double CostModel::piece_bytes(const TensorType& type, const Sbp& sbp) const {
  const int64_t bytes = type.bytes();
  return static_cast<double>(sbp.is_split() ? bytes / sbp.extent * share_of(sbp.extent, ranks(), 0).length : bytes);
}

double CostModel::compute(const Graph& graph, const Op& op, const std::optional<Rule>& rule,
                          const Signature& signature) const {
  if (rule && rule->view) return hardware_.seconds_per_op;
  double bytes = 0;
  auto touch = [&](const std::vector<ValueId>& values, const std::vector<Sbp>& states) {
    for (size_t i = 0; i < values.size(); ++i) {
      if (values[i] != kNoValue) bytes += piece_bytes(graph.values[values[i]], states[i]);
    }
  };
  touch(op.inputs, signature.inputs);
  touch(op.outputs, signature.outputs);
  const auto flops = static_cast<double>(rule ? signature.share(rule->flops, ranks(), 0) : 0);
  return hardware_.seconds_per_op + flops / hardware_.flops_per_second + bytes / hardware_.memory_bytes_per_second;
}

double CostModel::boxing(const TensorType& type, const Sbp& from, const Sbp& to, bool dense) const {
  const std::optional<BoxingKind> kind = boxing_between(from, to, ranks());
  if (!kind) return 0;
  const double before = piece_bytes(type, from);
  const double after = piece_bytes(type, to);
  const double others = 1 - 1.0 / ranks();
  // A piece is one stretch of memory, and travels without packing, only if nothing lies outside its factor.
  auto packing = [&](const Sbp& sbp) {
    const bool scattered = sbp.is_split() && sbp.outer * product(std::span(type.shape).first(sbp.dim)) > 1;
    return scattered ? 2 * std::max(before, after) * others : 0;
  };

  double sent = 0;
  double copied = (dense ? 0 : 4 * before) + packing(from) + packing(to);
  switch (*kind) {
    case BoxingKind::kSlice:
    case BoxingKind::kMask:
      copied += after;
      break;
    case BoxingKind::kPad:
      copied += before + after;
      break;
    case BoxingKind::kAllGather:
      sent = before * (ranks() - 1);
      copied += 2 * before;
      break;
    case BoxingKind::kAllToAll:
      sent = std::max(before, after) * others;
      copied += 2 * after;
      break;
    case BoxingKind::kReduceScatter:
      sent = after * (ranks() - 1);
      copied += 3 * sent;
      break;
    case BoxingKind::kAllReduce:
      sent = 2 * before * others;
      copied += 3 * before * others;
      break;
  }
  const Link& link = hardware_.between_ranks;
  const double travel = communicates(*kind) ? link.latency_seconds + sent / link.bytes_per_second : 0;
  return hardware_.seconds_per_op + travel + copied / hardware_.memory_bytes_per_second;
}

double CostModel::upload(const TensorType& type, const Sbp& to) const {
  return static_cast<double>(type.bytes() * (to.is_split() ? 1 : ranks())) / hardware_.from_script.bytes_per_second;
}

}  // namespace meshwright
