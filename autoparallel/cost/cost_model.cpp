#include "autoparallel/cost/cost_model.h"

#include <algorithm>
#include <cmath>
#include "ops/costs.h"
#include "ops/indexing.h"
#include "ops/micro_batches.h"
#include "ops/routing.h"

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
// Finding a row of a large table takes as long as reading so much, however narrow a rank's part of it is.
constexpr double kBytesPerId = 128;
constexpr double kRounding = 1e-6;

}  // namespace

double arithmetic_seconds(const StepAnalysis& analysis, size_t index, const Rates& rates) {
  return arithmetic_seconds(analysis.graph(), analysis.graph().ops[index], analysis.flops(index), rates);
}

Price& Price::operator+=(const Price& other) {
  busy += other.busy;
  waiting += other.waiting;
  latency += other.latency;
  sent_bytes += other.sent_bytes;
  return *this;
}

CostModel::CostModel(const Hardware& hardware, Mesh mesh, int micro_batches)
    : hardware_(hardware), mesh_(std::move(mesh)), micro_batches_(micro_batches) {
  for (size_t axis = 0; axis < mesh_.axes.size(); ++axis) {
    const int size = mesh_.axes[axis];
    const int stride = mesh_.stride(axis);
    // A group that does not tile the nodes has some rank alone on one.
    const bool tiles =
        hardware.devices_per_node % (size * stride) == 0 || (size * stride) % hardware.devices_per_node == 0;
    const int local =
        hardware.nodes == 1 ? size : (tiles ? std::clamp(hardware.devices_per_node / stride, 1, size) : 1);
    local_.push_back(local);
    remote_.push_back(size == 1 ? 0 : static_cast<double>(size - local) / (size - 1));
  }
}

double CostModel::share(States layout, const std::optional<Sbp>& micro_batch) const {
  double share = 1;
  int64_t rows = micro_batch ? micro_batch->extent : 0;
  for (size_t axis = 0; axis < layout.size(); ++axis) {
    if (!layout[axis].is_split()) continue;
    // The other ranks have tables of their own meanwhile.
    if (layout[axis].is_sole()) share /= mesh_.axes[axis];
    int64_t before = layout[axis].extent;
    for (size_t outer = 0; outer < axis; ++outer) {
      if (layout[outer] == layout[axis]) before = share_of(before, mesh_.axes[outer], 0).length;
    }
    share *= static_cast<double>(share_of(before, mesh_.axes[axis], 0).length) / static_cast<double>(before);
    if (layout[axis] == micro_batch) rows = share_of(before, mesh_.axes[axis], 0).length;
  }
  // With fewer rows than micro-batches, the ranks are busy in different micro-batches, and each micro-batch takes as
  // long as one row.
  return micro_batch && micro_batch->is_split() ? share / static_cast<double>(std::min<int64_t>(micro_batches_, rows))
                                                : share;
}

double CostModel::memory_seconds(double bytes) const {
  const Rates& rates = hardware_.per_second;
  if (bytes <= kCachedBytes) return bytes / rates.cache_bytes;
  const double missed =
      bytes >= kUncachedBytes ? 1 : std::log(bytes / kCachedBytes) / std::log(kUncachedBytes / kCachedBytes);
  return bytes * (missed / rates.memory_bytes + (1 - missed) / rates.cache_bytes);
}

double CostModel::compute(const StepAnalysis& analysis, size_t index,
                          std::span<const Signature* const> signatures) const {
  const double overhead = 1 / hardware_.per_second.ops;
  if (analysis.is_view(index)) return overhead;
  const Op& op = analysis.graph().ops[index];
  std::array<Sbp, kMostAxes> states;
  auto layout = [&](auto state_in) {
    std::ranges::transform(signatures, states.begin(), state_in);
    return States(states).first(signatures.size());
  };
  double touched = 0;
  double passed = 0;
  double cold = 0;
  const Fusing& fusing = analysis.fusing[index];
  auto touch = [&](const std::vector<ValueId>& values, std::vector<Sbp> Signature::*side,
                   const std::optional<Sbp>& slice) {
    const unsigned at_hand = side == &Signature::inputs ? fusing.inputs_at_hand : unsigned{fusing.result_stays};
    for (size_t i = 0; i < values.size(); ++i) {
      if (values[i] == kNoValue) continue;
      const std::optional<Sbp>& micro_batch = slice ? slice : analysis.step.micro_batches[values[i]];
      const size_t maker = analysis.provenance[analysis.provenance[values[i]].root].maker;
      const bool is_cold = analysis.step.places[maker].slot >= 0 || index > maker + kCachedOps;
      (at_hand != 0 && (at_hand >> i & 1) != 0 ? passed : (is_cold ? cold : touched)) +=
          bytes(analysis.graph().values[values[i]], layout([&](auto* each) { return (each->*side)[i]; }), micro_batch);
    }
  };
  // What enters or leaves a micro-batch touches only that micro-batch's slice of the whole. A lookup touches only the
  // rows it finds.
  const std::optional<Sbp> none;
  if (!ops::is<ops::RowAccess>(op))
    touch(op.inputs, &Signature::inputs,
          ops::is<ops::EnterMicroBatch>(op) ? analysis.step.micro_batches[op.outputs[0]] : none);
  if (ops::is<ops::AddListedRows>(op)) {
    constexpr size_t kRows = ops::AddListedRows::kRows;
    touched =
        bytes(analysis.graph().values[op.inputs[kRows]], layout([](auto* each) { return each->inputs[kRows]; }), none);
    cold = 2 * touched;
  } else {
    touch(op.outputs, &Signature::outputs,
          ops::is<ops::LeaveMicroBatch>(op) ? analysis.step.micro_batches[op.inputs[0]] : none);
  }
  if (analysis.tables.table_of(index) >= 0 && ops::is<ops::RowAccess>(op)) {
    const ValueId ids = op.inputs[ops::RowAccess::kIds];
    cold +=
        kBytesPerId * static_cast<double>(analysis.graph().values[ids].elements()) *
        share(layout([](auto* each) { return each->inputs[ops::RowAccess::kIds]; }), analysis.step.micro_batches[ids]);
  }
  const States loops = layout([](const Signature* each) { return each->loop; });
  const double part = share(loops, analysis.step.places[index].micro_batch) * imbalance(analysis, index, loops);
  const double arithmetic = part * arithmetic_seconds(analysis, index, hardware_.per_second);
  const double memory = memory_seconds(touched) + cold / hardware_.per_second.memory_bytes +
                        passed / (kTileSpeedup * hardware_.per_second.cache_bytes);
  double seconds = fusing.result_stays ? 0 : overhead;
  if (hardware_.capabilities.matmul_tile > 0 && definition_of(op).work == Work::kMatmul && arithmetic > 0) {
    const ValueId result = op.outputs[0];
    const double padding =
        tile_padding(analysis.graph().values[result], layout([](auto* each) { return each->outputs[0]; }),
                     analysis.step.micro_batches[result]);
    // The longer of the two hides most of the other.
    seconds += std::hypot(padding * arithmetic, memory);
  } else {
    seconds += arithmetic + memory;
  }
  for (int axis = 0; axis < std::ssize(signatures); ++axis) {
    if (!routes(op, *signatures[axis])) continue;
    double row_bytes = 0;
    for (const ValueId value : ops::routed_operands(op))
      row_bytes += static_cast<double>(analysis.graph().values[value].bytes());
    seconds += routing(part * row_bytes, axis).seconds();
    if (!ops::is<ops::RowAccess>(op)) continue;
    const auto ids = static_cast<double>(analysis.graph().values[op.inputs[ops::RowAccess::kIds]].elements());
    seconds += part * ids * ops::Distinct::kCost / hardware_.per_second.function_values;
  }
  return seconds;
}

// How many times as many elements a rank's piece of a matrix has, once it is rounded up to whole tiles.
double CostModel::tile_padding(const TensorType& type, States layout, const std::optional<Sbp>& micro_batch) const {
  double padding = 1;
  for (int dim = std::max(type.rank() - 2, 0); dim < type.rank(); ++dim) {
    std::array<Sbp, kMostAxes> along;
    auto keep = [&](const Sbp& state) { return state.is_split() && state.dim == dim ? state : Sbp(); };
    std::ranges::transform(layout, along.begin(), keep);
    const double length = static_cast<double>(type.shape[dim]) *
                          share(States(along).first(layout.size()), keep(micro_batch.value_or(Sbp())));
    const double tiles = length / hardware_.capabilities.matmul_tile;
    padding *= std::ceil(tiles - kRounding) / tiles;
  }
  return padding;
}

// Along a triangular factor the last rank has the most work, and the less so the more blocks it has a part of.
double CostModel::imbalance(const StepAnalysis& analysis, size_t index, States loops) const {
  double takers = 1;
  int64_t blocks = 1;
  for (size_t axis = 0; axis < loops.size(); ++axis) {
    if (loops[axis].extent <= 1 || !analysis.refined.rules[index]->factors[loops[axis].dim].triangular) continue;
    takers *= mesh_.axes[axis];
    blocks = loops[axis].outer;
  }
  return 1 + (1 - 1 / takers) / static_cast<double>(blocks);
}

// The counts go first, and then the rows there and back. Each is put in order on the way.
Price CostModel::routing(double row_bytes, int axis) const {
  constexpr int kExchanges = 3;
  constexpr int kSmallOps = 20;
  const int ranks = mesh_.axes[axis];
  Price price = travel(row_bytes * (1 - 1.0 / ranks), ranks - 1, remote_[axis]);
  price.latency *= kExchanges;
  price.busy += kSmallOps / hardware_.per_second.ops + memory_seconds(2 * row_bytes);
  return price;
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

// Every hop carries all that a rank sends. The rings leave a node by the links of all its ranks, and the slowest hop
// sets the pace.
Price CostModel::round_a_ring(double bytes, int axis) const {
  Price price = travel(bytes, mesh_.axes[axis] - 1, remote_[axis]);
  if (remote_[axis] == 0) return price;
  const Link& far = hardware_.between_nodes;
  const double seconds = std::max(bytes / local_[axis] / far.bytes_per_second,
                                  local_[axis] > 1 ? bytes / hardware_.within_node.bytes_per_second : 0);
  price.waiting = seconds * far.overlap;
  price.busy = seconds - price.waiting;
  return price;
}

Price CostModel::boxing(const TensorType& type, const std::optional<Sbp>& micro_batch, BoxingKind kind, int axis,
                        States from, States to, bool dense) const {
  const double before = bytes(type, from, micro_batch);
  const double after = bytes(type, to, micro_batch);
  const bool everyone = kind == BoxingKind::kSend;
  const int ranks = everyone ? mesh_.ranks() : mesh_.axes[axis];
  const double others = 1 - 1.0 / ranks;
  // A piece is one stretch of memory, and travels without packing, only if nothing lies outside its factor.
  auto packing = [&](const Sbp& sbp) {
    const bool scattered = sbp.is_split() && sbp.outer * product(std::span(type.shape).first(sbp.dim)) > 1;
    return scattered ? 2 * std::max(before, after) * others : 0;
  };

  double sent = 0;
  const double packed = (dense ? 0 : 4 * before) + packing(from[axis]) + packing(to[axis]);
  double copied = 0;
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
    case BoxingKind::kFetch:
    case BoxingKind::kOffload:
      return offloading(before);
  }
  Price price;
  if (communicates(kind) && hardware_.capabilities.has_collectives && !everyone && kind != BoxingKind::kAllToAll) {
    price = round_a_ring(sent, axis);
    copied = 0;  // The collective copies and adds as it goes.
  } else if (communicates(kind)) {
    price = travel(sent, ranks - 1, everyone ? std::ranges::max(remote_) : remote_[axis]);
  }
  if (kind == BoxingKind::kAllReduce) price.latency *= 2;
  price.busy += 1 / hardware_.per_second.ops + memory_seconds(packed + copied);
  return price;
}

Price CostModel::conversion(const TensorType& type, const std::optional<Sbp>& micro_batch, const Layout& from,
                            const Layout& to, bool dense) const {
  Price price;
  for (Hops hops(from, to, mesh_); hops.next(); dense = true) {
    price += boxing(type, micro_batch, hops.kind(), hops.axis(), hops.before(), hops.after(), dense);
  }
  return price;
}

Price CostModel::transfer(double bytes, int from_rank, int to_rank) const {
  const bool remote = from_rank / hardware_.devices_per_node != to_rank / hardware_.devices_per_node;
  return travel(bytes, 1, remote ? 1 : 0);
}

Price CostModel::offloading(double bytes) const {
  const Link& link = hardware_.capabilities.next_tier;
  const double described = hardware_.per_second.offload_bytes;
  const double seconds = bytes / (described > 0 ? described : link.bytes_per_second);
  return {seconds * (1 - link.overlap), seconds * link.overlap, link.latency_seconds};
}

// A miss takes as long for a part of a row as for all of it.
double CostModel::cached_rows(const TensorType& ids, States table, States of_ids,
                              const std::optional<Sbp>& micro_batch) const {
  constexpr double kSecondsPerMiss = 4e-6;
  constexpr double kMissRate = 0.1;
  double rows = static_cast<double>(ids.elements()) * share(of_ids, micro_batch);
  for (size_t axis = 0; axis < table.size(); ++axis)
    rows /= table[axis].is_split() && table[axis].dim == 0 && !of_ids[axis].is_split() ? mesh_.axes[axis] : 1;
  return rows * kMissRate * kSecondsPerMiss;
}

double CostModel::upload(const TensorType& type, States layout) const {
  return bytes(type, layout, {}) * mesh_.ranks() / hardware_.from_script.bytes_per_second;
}

}  // namespace meshwright
