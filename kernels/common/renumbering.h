#pragma once

#include "kernels/common/kernel.h"

namespace meshwright {

// Turns indices along one dimension of a whole value into positions in the rank's piece.
class Renumbering {
 public:
  static constexpr int64_t kElsewhere = -1;

  Renumbering(const Buffer& buffer, int dim, Seat seat);

  int64_t size() const { return size_; }
  bool changes_nothing() const { return positions_.back() == size_; }
  // kElsewhere for what another rank holds, and for `ignored`. Any other index that is out of range throws.
  at::Tensor operator()(const at::Tensor& indices, std::optional<int64_t> ignored = {}) const;

 private:
  at::Tensor on_gpu(const at::Tensor& indices, std::optional<int64_t> ignored) const;

  int64_t size_;
  std::vector<Run> held_;
  Ints positions_;  // Of each run's start.
};

// `rows` are what a Renumbering gave.
void add_renumbered_rows(const at::Tensor& table, const at::Tensor& rows, const at::Tensor& terms,
                         const at::Scalar& factor);

// The shape of the rows that the ids name in the table.
Shape shape_of_rows(const at::Tensor& table, const at::Tensor& ids);

}  // namespace meshwright
