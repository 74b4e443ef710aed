#include "worker/lazy_filling.h"

#include <algorithm>

namespace meshwright {

void overlay_rows(LazyRows& table, const Region& piece, const FilePart& part, std::span<const int64_t> rows) {
  const DType dtype = table.recipe->type().dtype;
  const Region columns = intersect({piece[1]}, {part.region[1]});
  if (columns[0].empty()) return;
  const Slice from({part.region[1]}, columns, dtype);
  const Slice to({piece[1]}, columns, dtype);
  const auto part_bytes = static_cast<int64_t>(from.piece_bytes());
  std::vector<std::byte> common(from.bytes());
  const int64_t step = table.recipe->rows_at_once();
  for (int64_t done = 0; done < std::ssize(rows); done += step) {
    const std::span some = rows.subspan(done, std::min(step, std::ssize(rows) - done));
    const Region given = {runs_at(part.region[0], some)};
    const std::vector<Run> wanted = intersect(given, {piece[0]})[0];
    if (wanted.empty()) continue;
    auto positions = [&](const std::vector<Run>& among) {
      std::vector<int64_t> all;
      for (const Run& run : positions_in(among, wanted)) {
        for (int64_t position = run.start; position < run.end(); ++position) all.push_back(position);
      }
      return all;
    };
    const std::vector<int64_t> sources = positions(given[0]);
    const std::vector<int64_t> targets = positions(piece[0]);
    std::vector<std::byte> stored(some.size() * part_bytes);
    part.read(done * part_bytes, stored);
    const at::Tensor matrix = table.read(targets);
    for (size_t index = 0; index < targets.size(); ++index) {
      from.pack(&stored[sources[index] * part_bytes], common.data());
      to.unpack(common.data(), static_cast<std::byte*>(matrix.data_ptr()) + index * table.row_bytes);
    }
    table.write(targets, matrix);
  }
}

}  // namespace meshwright
