#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace meshwright {

// The rows of an offloaded value that have changed since a snapshot wrote all of it.
class ChangedRows {
 public:
  // That snapshot, and where the value lies in the rank's file of it.
  struct Base {
    int64_t snapshot = 0;
    int64_t offset = 0;
  };

  ChangedRows(Base base, int64_t rows) : base_(base), rows_(rows) {}

  const Base& base() const { return base_; }
  int64_t count() const { return count_; }
  // A negative number stands for no row.
  void add(std::span<const int64_t> rows) {
    changed_.resize(rows_);
    for (const int64_t row : rows) {
      if (row < 0 || changed_[row]) continue;
      changed_[row] = true;
      ++count_;
    }
  }
  // Ascending.
  std::vector<int64_t> list() const {
    std::vector<int64_t> rows;
    rows.reserve(count_);
    for (int64_t row = 0; row < std::ssize(changed_); ++row) {
      if (changed_[row]) rows.push_back(row);
    }
    return rows;
  }

 private:
  Base base_;
  int64_t rows_;
  int64_t count_ = 0;
  std::vector<bool> changed_;
};

}  // namespace meshwright
