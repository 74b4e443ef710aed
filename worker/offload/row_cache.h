#pragma once

#include <ATen/core/Tensor.h>

#include "worker/offload/lazy_rows.h"

namespace meshwright {

// The rows of an offloaded table that were used last, on the device. It is set-associative, and writes a changed row
// back when that has to make way. In the lists of rows, a negative number stands for none.
class RowCache {
 public:
  // What it takes in host memory for each row that it can hold.
  static constexpr int64_t kIndexBytes = 16;

  // `memory` is a matrix of the table's width, with more than 16 rows. With `lazy`, nothing lies at `table`.
  RowCache(const Tiers& tiers, std::byte* table, LazyRows* lazy, at::Tensor memory);

  // Fills the matrix `result`, with zeros for no row. Returns how many of the rows were not in the cache.
  int64_t take(std::span<const int64_t> rows, const at::Tensor& result);
  void add(std::span<const int64_t> rows, const at::Tensor& terms);
  // Where those of the rows lie in the tiers that are stored there, and are not in the cache.
  std::vector<const std::byte*> find_missing(std::span<const int64_t> rows);
  int64_t row_bytes() const { return row_bytes_; }
  // The table is then up to date.
  void write_back();
  void end_laziness() { lazy_ = nullptr; }

 private:
  static constexpr int64_t kWays = 8;
  struct Way {
    int64_t row = -1;
    uint64_t used : 63 = 0;
    uint64_t changed : 1 = 0;
  };
  // Rows, each with its place in the cache.
  struct Moves {
    std::vector<int64_t> rows;
    std::vector<int64_t> places;
  };

  std::span<Way> set_of(int64_t row);
  // Brings in as many of the first rows as it can hold at once, and gives their places on the device.
  at::Tensor admit(std::span<const int64_t> rows, bool changes);
  at::Tensor on_device(std::vector<int64_t>& places) const;
  void make_unstored(Moves& moves);
  void read(Moves& moves);
  void write(Moves& moves);
  std::vector<Tiers::Row> ends_of(const Moves& moves, const at::Tensor& host) const;

  const Tiers& tiers_;
  std::byte* table_;
  LazyRows* lazy_;
  at::Tensor memory_;  // After the ways come a row of zeros, and one that takes what is added to no row.
  int64_t row_bytes_;
  std::vector<Way> ways_;
  uint64_t now_ = 0;
  int64_t misses_ = 0;
};

}  // namespace meshwright
