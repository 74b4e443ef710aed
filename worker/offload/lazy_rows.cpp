#include "worker/offload/lazy_rows.h"

#include <algorithm>

namespace meshwright {
namespace {

constexpr int64_t kBlockBytes = int64_t{1} << 20;

}  // namespace

LazyRows::LazyRows(Tiers& tiers, std::shared_ptr<Recipe> made_by)
    : recipe(std::move(made_by)), row_bytes(recipe->type().shape[1] * item_size(recipe->type().dtype)), tiers_(tiers) {}

std::vector<int64_t> LazyRows::stored_rows() const {
  std::vector<int64_t> rows;
  for (const auto& entry : places_) rows.push_back(entry.first);
  std::ranges::sort(rows);
  return rows;
}

std::byte* LazyRows::find(int64_t row) const {
  const auto found = places_.find(row);
  return found == places_.end() ? nullptr : found->second;
}

std::byte* LazyRows::place(int64_t row) {
  if (std::byte* known = find(row)) return known;
  if (std::ssize(free_) < row_bytes) {
    const size_t bytes = std::max(kBlockBytes, row_bytes);
    free_ = {tiers_.allocate(bytes), bytes};
    blocks_.emplace_back(free_.data(), [&tiers = tiers_, bytes](std::byte* block) { tiers.release(block, bytes); });
  }
  return places_[row] = std::exchange(free_, free_.subspan(row_bytes)).data();
}

at::Tensor LazyRows::read(std::span<const int64_t> rows) {
  at::Tensor matrix = recipe->make(rows).cpu();
  std::vector<Tiers::Row> ends;
  for (auto* into = static_cast<std::byte*>(matrix.data_ptr()); const int64_t row : rows) {
    if (std::byte* from = find(row)) ends.emplace_back(from, into);
    into += row_bytes;
  }
  tiers_.read_rows(ends, row_bytes);
  return matrix;
}

void LazyRows::write(std::span<const int64_t> rows, const at::Tensor& matrix) {
  std::vector<Tiers::Row> ends;
  for (auto* from = static_cast<std::byte*>(matrix.data_ptr()); const int64_t row : rows)
    ends.emplace_back(place(row), std::exchange(from, from + row_bytes));
  tiers_.write_rows(ends, row_bytes);
}

}  // namespace meshwright
