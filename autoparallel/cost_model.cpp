#include "autoparallel/cost_model.h"

#include <algorithm>
#include <cmath>
#include <unordered_map>

#include "ir/ops.h"

namespace meshwright {
namespace {

// Operands up to the first size stay in the cache from one op to the next, and those from the second on do not.
constexpr double kCachedBytes = 1 << 20;
constexpr double kUncachedBytes = 32 << 20;
// Between the ops of a fused chain, values pass this much faster than through the cache between two kernels.
constexpr double kTileSpeedup = 3;
// What was made more ops ago than this, as a weight or a saved activation is, has left the cache whatever its size.
constexpr size_t kCachedOps = 64;
// Each further peer of an exchange adds this part of a latency.
constexpr double kLatencyPerPeer = 0.1;

// By op family: the work for each element of its largest operand, in evaluations of a function such as tanh.
double function_work(std::string_view family) {
  static const std::unordered_map<std::string_view, double> table = [] {
    std::unordered_map<std::string_view, double> made;
    auto add = [&](double work, std::initializer_list<std::string_view> families) {
      for (const std::string_view name : families) made[name] = work;
    };
    add(0.25, {"aten::div", "aten::addcdiv", "aten::sqrt", "aten::rsqrt", "aten::reciprocal", "aten::native_layer_norm",
               "aten::native_group_norm", "aten::masked_fill", "aten::where", "aten::ge", "aten::gt", "aten::le",
               "aten::lt"});
    add(0.5, {"aten::exp", "aten::log", "aten::sigmoid", "aten::silu", "aten::silu_backward", "aten::_softmax",
              "aten::_safe_softmax", "aten::_log_softmax", "aten::_log_softmax_backward_data", ops::kSumExp,
              ops::kLogSoftmaxBackward, "aten::native_layer_norm_backward", "aten::native_group_norm_backward"});
    add(1, {"aten::tanh", "aten::gelu", "aten::gelu_backward", "aten::erf", "aten::sin", "aten::cos", "aten::elu",
            "aten::softplus", "aten::mish", "aten::avg_pool2d", "aten::avg_pool2d_backward",
            "aten::max_pool2d_with_indices_backward"});
    add(4, {"aten::sort", "aten::topk"});
    add(12, {"aten::max_pool2d_with_indices"});
    return made;
  }();
  const auto found = table.find(family);
  return found == table.end() ? 0 : found->second;
}

}  // namespace

double arithmetic_seconds(const Study& study, size_t index, const Rates& rates) {
  const Op& op = study.graph().ops[index];
  const std::vector<TensorType>& types = study.graph().values;
  if (const auto flops = static_cast<double>(study.flops(index)); flops > 0) {
    auto rate = std::pair(rates.matmul_flops, rates.half_matmul_flops);
    if (op.name.find("convolution") != std::string::npos)
      rate = {rates.convolution_flops, rates.half_convolution_flops};
    if (op.name.starts_with(ops::kAttention)) {
      rate = op.arg<double>(6) > 0 ? std::pair(rates.dropout_attention_flops, rates.half_dropout_attention_flops)
                                   : std::pair(rates.attention_flops, rates.half_attention_flops);
    }
    const auto [single, half] = rate;
    const int64_t size = item_size(types[op.inputs[0]].dtype);
    if (size != 2) return flops / single * (static_cast<double>(size) / 4);
    return half > 0 ? flops / half : flops / single * (rates.matmul_flops / rates.half_matmul_flops);
  }
  int64_t elements = 0;
  for (const auto* values : {&op.inputs, &op.outputs}) {
    for (const ValueId value : *values) elements = std::max(elements, value == kNoValue ? 0 : types[value].elements());
  }
  if (op.name == ops::kUniform || op.name == ops::kNormal) return static_cast<double>(elements) / rates.random_numbers;
  return static_cast<double>(elements) * function_work(op.family()) / rates.function_values;
}

Price& Price::operator+=(const Price& other) {
  busy += other.busy;
  waiting += other.waiting;
  latency += other.latency;
  sent_bytes += other.sent_bytes;
  return *this;
}

CostModel::CostModel(const Hardware& hardware, Mesh mesh, int turns)
    : hardware_(hardware), mesh_(std::move(mesh)), turns_(turns) {
  for (size_t axis = 0; axis < mesh_.axes.size(); ++axis) {
    const int size = mesh_.axes[axis];
    const int stride = mesh_.stride(axis);
    // A group that does not tile the nodes has some rank alone on one.
    const bool tiles =
        hardware.devices_per_node % (size * stride) == 0 || (size * stride) % hardware.devices_per_node == 0;
    const int local =
        hardware.nodes == 1 ? size : (tiles ? std::clamp(hardware.devices_per_node / stride, 1, size) : 1);
    remote_.push_back(size == 1 ? 0 : static_cast<double>(size - local) / (size - 1));
  }
}

double CostModel::share(States layout, const std::optional<Sbp>& turn) const {
  double share = 1;
  int64_t rows = turn ? turn->extent : 0;
  for (size_t axis = 0; axis < layout.size(); ++axis) {
    if (!layout[axis].is_split()) continue;
    int64_t before = layout[axis].extent;
    for (size_t outer = 0; outer < axis; ++outer) {
      if (layout[outer] == layout[axis]) before = share_of(before, mesh_.axes[outer], 0).length;
    }
    share *= static_cast<double>(share_of(before, mesh_.axes[axis], 0).length) / static_cast<double>(before);
    if (layout[axis] == turn) rows = share_of(before, mesh_.axes[axis], 0).length;
  }
  // With fewer rows than turns, the ranks are busy in different turns, and each turn takes as long as one row.
  return turn && turn->is_split() ? share / static_cast<double>(std::min<int64_t>(turns_, rows)) : share;
}

double CostModel::memory_seconds(double bytes) const {
  const Rates& rates = hardware_.per_second;
  if (bytes <= kCachedBytes) return bytes / rates.cache_bytes;
  const double missed =
      bytes >= kUncachedBytes ? 1 : std::log(bytes / kCachedBytes) / std::log(kUncachedBytes / kCachedBytes);
  return bytes * (missed / rates.memory_bytes + (1 - missed) / rates.cache_bytes);
}

double CostModel::compute(const Study& study, size_t index, std::span<const Signature* const> signatures) const {
  const double overhead = 1 / hardware_.per_second.ops;
  if (study.is_view(index)) return overhead;
  const Op& op = study.graph().ops[index];
  std::array<Sbp, kMostAxes> states;
  auto layout = [&](auto state_in) {
    std::ranges::transform(signatures, states.begin(), state_in);
    return States(states).first(signatures.size());
  };
  double touched = 0;
  double passed = 0;
  double cold = 0;
  const Fusing& fusing = study.fusing[index];
  auto touch = [&](const std::vector<ValueId>& values, std::vector<Sbp> Signature::*side,
                   const std::optional<Sbp>& slice) {
    const unsigned at_hand = side == &Signature::inputs ? fusing.inputs_at_hand : unsigned{fusing.result_stays};
    for (size_t i = 0; i < values.size(); ++i) {
      if (values[i] == kNoValue) continue;
      const std::optional<Sbp>& turn = slice ? slice : study.step.turns[values[i]];
      const size_t maker = study.provenance[study.provenance[values[i]].root].maker;
      const bool is_cold = study.step.places[maker].slot >= 0 || index > maker + kCachedOps;
      (at_hand != 0 && (at_hand >> i & 1) != 0 ? passed : (is_cold ? cold : touched)) +=
          bytes(study.graph().values[values[i]], layout([&](auto* each) { return (each->*side)[i]; }), turn);
    }
  };
  // What enters or leaves a turn touches only that turn's slice of the whole. A lookup touches only the rows it finds.
  const std::optional<Sbp> none;
  if (op.name != "aten::embedding")
    touch(op.inputs, &Signature::inputs, op.name == ops::kEnterTurn ? study.step.turns[op.outputs[0]] : none);
  touch(op.outputs, &Signature::outputs, op.name == ops::kLeaveTurn ? study.step.turns[op.inputs[0]] : none);
  const double part = share(layout([](const Signature* each) { return each->loop; }), study.step.places[index].turn);
  return (fusing.result_stays ? 0 : overhead) + part * arithmetic_seconds(study, index, hardware_.per_second) +
         memory_seconds(touched) + cold / hardware_.per_second.memory_bytes +
         passed / (kTileSpeedup * hardware_.per_second.cache_bytes);
}

Price CostModel::travel(double bytes, int peers, double remote) const {
  const Link& near = hardware_.within_node;
  const Link& far = hardware_.between_nodes;
  const double local = bytes * (1 - remote) / near.bytes_per_second;
  const double distant = bytes * remote / far.bytes_per_second;
  const double waiting = local * near.overlap + distant * far.overlap;
  const double latency = (remote > 0 ? far : near).latency_seconds * (1 + kLatencyPerPeer * (peers - 1));
  return {local + distant - waiting, waiting, latency, bytes};
}

Price CostModel::boxing(const TensorType& type, const std::optional<Sbp>& turn, BoxingKind kind, int axis, States from,
                        States to, bool dense) const {
  const double before = bytes(type, from, turn);
  const double after = bytes(type, to, turn);
  const bool everyone = kind == BoxingKind::kSend;
  const int ranks = everyone ? mesh_.ranks() : mesh_.axes[axis];
  const double others = 1 - 1.0 / ranks;
  // A piece is one stretch of memory, and travels without packing, only if nothing lies outside its factor.
  auto packing = [&](const Sbp& sbp) {
    const bool scattered = sbp.is_split() && sbp.outer * product(std::span(type.shape).first(sbp.dim)) > 1;
    return scattered ? 2 * std::max(before, after) * others : 0;
  };

  double sent = 0;
  double copied = (dense ? 0 : 4 * before) + packing(from[axis]) + packing(to[axis]);
  switch (kind) {
    case BoxingKind::kSlice:
    case BoxingKind::kMask:
      copied += after;
      break;
    case BoxingKind::kPad:
      copied += before + after;
      break;
    case BoxingKind::kAllGather:
      sent = before * (ranks - 1);
      copied += 2 * before;
      break;
    case BoxingKind::kAllToAll:
    case BoxingKind::kSend:
      sent = std::max(before, after) * others;
      copied += 2 * after;
      break;
    case BoxingKind::kReduceScatter:
      sent = after * (ranks - 1);
      copied += sent + 2 * after;
      break;
    case BoxingKind::kAllReduce:
      sent = 2 * before * others;
      copied += before + before / ranks;
      break;
  }
  Price price =
      communicates(kind) ? travel(sent, ranks - 1, everyone ? std::ranges::max(remote_) : remote_[axis]) : Price();
  if (kind == BoxingKind::kAllReduce) price.latency *= 2;
  price.busy += 1 / hardware_.per_second.ops + memory_seconds(copied);
  return price;
}

Price CostModel::conversion(const TensorType& type, const std::optional<Sbp>& turn, const Layout& from,
                            const Layout& to, bool dense) const {
  Price price;
  for (Hops hops(from, to, mesh_); hops.next(); dense = true) {
    price += boxing(type, turn, hops.kind(), hops.axis(), hops.before(), hops.after(), dense);
  }
  return price;
}

Price CostModel::transfer(double bytes, int from_rank, int to_rank) const {
  const bool remote = from_rank / hardware_.devices_per_node != to_rank / hardware_.devices_per_node;
  return travel(bytes, 1, remote ? 1 : 0);
}

double CostModel::upload(const TensorType& type, States layout) const {
  return bytes(type, layout, {}) * mesh_.ranks() / hardware_.from_script.bytes_per_second;
}

}  // namespace meshwright
