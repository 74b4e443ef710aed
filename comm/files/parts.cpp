#include "comm/files/parts.h"

#include <algorithm>
#include <cstring>

#include "base/error.h"

namespace meshwright {

namespace {

constexpr int64_t kChunkBytes = int64_t{8} << 20;
// A shorter stretch is read together with its neighbours, and whatever lies between them.
constexpr int64_t kLoneStretchBytes = int64_t{256} << 10;
constexpr int64_t kWindowBytes = int64_t{2} << 20;

void add_chunks(Region region, size_t dim, int64_t item_bytes, std::vector<Region>& chunks) {
  const Shape shape = shape_of(region);
  const int64_t bytes = product(shape) * item_bytes;
  if (bytes <= kChunkBytes) return chunks.push_back(std::move(region));
  const int64_t step = std::max<int64_t>(kChunkBytes / (bytes / shape[dim]), 1);
  for (const Run& run : std::exchange(region[dim], {})) {
    for (int64_t start = run.start; start < run.end(); start += step) {
      region[dim] = {{start, std::min(step, run.end() - start)}};
      add_chunks(region, dim + 1, item_bytes, chunks);
    }
  }
}

void copy_part(const FilePart& part, const Slice& from, const Slice& to, std::span<std::byte> into) {
  const auto bytes = static_cast<int64_t>(from.bytes());
  const int64_t end = locate(from.table().data(), bytes - 1).offset + 1;
  std::vector<std::byte> window;
  int64_t window_start = 0;
  for (int64_t position = 0; position < bytes;) {
    const Stretch<int64_t> source = locate(from.table().data(), position);
    const Stretch<int64_t> target = locate(to.table().data(), position);
    const int64_t length = std::min(source.length, target.length);
    position += length;
    if (length >= kLoneStretchBytes || length == bytes) {
      part.read(source.offset, into.subspan(target.offset, length));
      continue;
    }
    if (source.offset + length > window_start + std::ssize(window)) {
      window.resize(std::min(kWindowBytes, end - source.offset));
      part.read(window_start = source.offset, window);
    }
    std::memcpy(&into[target.offset], &window[source.offset - window_start], length);
  }
}

}  // namespace

std::vector<Region> chunks_of(const Region& region, DType dtype) {
  std::vector<Region> chunks;
  add_chunks(region, 0, item_size(dtype), chunks);
  return chunks;
}

void assemble(const Region& wanted, DType dtype, const std::vector<FilePart>& parts, std::span<std::byte> into) {
  size_t found = 0;
  for (const FilePart& part : parts) {
    const Region common = intersect(wanted, part.region);
    const Slice from(part.region, common, dtype);
    if (from.bytes() > 0) copy_part(part, from, Slice(wanted, common, dtype), into);
    found += from.bytes();
  }
  require(found == into.size(), "a value's stored parts do not make up the whole");
}

std::vector<int64_t> flatten(const Region& region) {
  std::vector<int64_t> numbers;
  for (const std::vector<Run>& runs : region) {
    numbers.push_back(std::ssize(runs));
    for (const Run& run : runs) numbers.insert(numbers.end(), {run.start, run.length});
  }
  return numbers;
}

Region unflatten(std::span<const int64_t> numbers, const Shape& shape) {
  auto next = [&](int64_t least, int64_t most) {
    require(!numbers.empty() && numbers[0] >= least && numbers[0] <= most, "a stored part lies outside its value");
    return std::exchange(numbers, numbers.subspan(1))[0];
  };
  Region region;
  for (const int64_t extent : shape) {
    int64_t end = 0;
    for (Run& run : region.emplace_back(next(0, extent))) {
      run.start = next(end, extent);
      run.length = next(1, extent - run.start);
      end = run.end();
    }
  }
  return region;
}

}  // namespace meshwright
