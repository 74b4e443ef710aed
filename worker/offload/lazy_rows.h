#pragma once

#include <unordered_map>

#include "worker/offload/recipe.h"
#include "worker/offload/tiers.h"

namespace meshwright {

// A table of which only the changed rows are stored, side by side in the tiers. Its recipe makes any other.
class LazyRows {
 public:
  // A row keeps its address for as long as these are held, by any thread.
  using Blocks = std::vector<std::shared_ptr<std::byte>>;

  LazyRows(Tiers& tiers, std::shared_ptr<Recipe> made_by);

  int64_t stored() const { return std::ssize(places_); }
  const Blocks& blocks() const { return blocks_; }
  // Ascending.
  std::vector<int64_t> stored_rows() const;
  // Null unless it is stored.
  std::byte* find(int64_t row) const;
  // It counts as stored from now on.
  std::byte* place(int64_t row);

  // To and from a dense matrix in host memory. The rows ascend, and are no more than the recipe makes at once.
  at::Tensor read(std::span<const int64_t> rows);
  void write(std::span<const int64_t> rows, const at::Tensor& matrix);

  const std::shared_ptr<Recipe> recipe;
  const int64_t row_bytes;

 private:
  Tiers& tiers_;
  Blocks blocks_;
  std::span<std::byte> free_;  // Of the last.
  std::unordered_map<int64_t, std::byte*> places_;
};

}  // namespace meshwright
