#include "worker/offload/in_place.h"

#include <algorithm>

#include "base/error.h"

namespace meshwright {

// Where the piece has only some columns, reading past the others is quicker than a call for each row.
void InPlace::read(int64_t offset, std::span<std::byte> into) const {
  constexpr int64_t kReadAtOnce = 1 << 20;
  if (row_bytes == stride) return file.descriptor().read_at(start + offset, into);
  std::vector<std::byte> passage;
  for (const int64_t end = offset + std::ssize(into); offset < end;) {
    const int64_t until = std::min(end, offset + (kReadAtOnce / stride + 1) * row_bytes);
    const int64_t first = in_file(offset);
    passage.resize(in_file(until - 1) + 1 - first);
    file.descriptor().read_at(first, passage);
    while (offset < until) {
      const int64_t length = std::min(until - offset, row_bytes - offset % row_bytes);
      std::copy_n(&passage[in_file(offset) - first], length, into.end() - (end - offset));
      offset += length;
    }
  }
}

void InPlace::require_unchanged() const {
  require(!file.has_changed(), file.identity().path, " was read-only and so is read in place, but has been written to");
}

}  // namespace meshwright
