#pragma once

#include <span>

#include "autoparallel/analysis/step_analysis.h"
#include "ir/hardware.h"

namespace meshwright {

// A bucket is sent once it holds this much, or sooner when one of its results is needed.
constexpr int64_t kBucketBytes = int64_t{8} << 20;

// What one boxing costs a rank.
struct Price {
  double busy = 0;     // Seconds of the device's own: packing, adding, and driving the link.
  double waiting = 0;  // Further seconds on the link, in which it could compute.
  double latency = 0;  // Paid once for a whole bucket.
  double sent_bytes = 0;

  double seconds() const { return busy + waiting + latency; }
  Price& operator+=(const Price& other);
};

// Predicts for the rank with the largest share, which the others wait for, and for the mean micro-batch.
class CostModel {
 public:
  using States = std::span<const Sbp>;

  CostModel(const Hardware& hardware, Mesh mesh, int micro_batches);

  const Hardware& hardware() const { return hardware_; }
  const Mesh& mesh() const { return mesh_; }
  CostModel on(Mesh mesh) const { return {hardware_, std::move(mesh), micro_batches_}; }

  double share(States layout, const std::optional<Sbp>& micro_batch) const;
  double bytes(const TensorType& type, States layout, const std::optional<Sbp>& micro_batch) const {
    return static_cast<double>(type.bytes()) * share(layout, micro_batch);
  }

  // For op number `index`, with one signature for each axis.
  double compute(const StepAnalysis& analysis, size_t index, std::span<const Signature* const> signatures) const;
  // `dense` is false for a view, which must be copied into order before it can be cut up.
  Price boxing(const TensorType& type, const std::optional<Sbp>& micro_batch, BoxingKind kind, int axis, States from,
               States to, bool dense = true) const;
  // All the boxings from one layout to another.
  Price conversion(const TensorType& type, const std::optional<Sbp>& micro_batch, const Layout& from, const Layout& to,
                   bool dense = true) const;
  // For a routed op, whose operands with rows take so many bytes on a rank. `compute` includes it.
  Price routing(double row_bytes, int axis) const;
  // Of each rank's piece, to its counterpart in another mesh.
  Price transfer(double bytes, int from_rank, int to_rank) const;
  // To or from the next tier of memory.
  Price offloading(double bytes) const;
  // For a rank's part in finding so many rows of an offloaded table, where the table and their ids lie so.
  double cached_rows(const TensorType& ids, States table, States of_ids, const std::optional<Sbp>& micro_batch) const;
  double upload(const TensorType& type, States layout) const;
  // For reading or writing so much in one op.
  double memory_seconds(double bytes) const;

 private:
  Price travel(double bytes, int peers, double remote) const;
  Price round_a_ring(double bytes, int axis) const;
  double tile_padding(const TensorType& type, States layout, const std::optional<Sbp>& micro_batch) const;
  double imbalance(const StepAnalysis& analysis, size_t index, States loops) const;

  Hardware hardware_;
  Mesh mesh_;
  int micro_batches_;
  std::vector<int> local_;      // By axis: the ranks of a group that share a node.
  std::vector<double> remote_;  // By axis: the part of a rank's peers that are on other nodes.
};

// For the whole op on one device, leaving out the time that its operands take through memory.
double arithmetic_seconds(const StepAnalysis& analysis, size_t index, const Rates& rates);

}  // namespace meshwright
