#include "ir/channels_last.h"

#include <algorithm>

#include "ir/strides.h"

namespace meshwright {
namespace {

void put_channels_last(Buffer& buffer) {
  constexpr std::array kNewPlaces = {0, 3, 1, 2};
  Shape& shape = buffer.type.shape;
  require(shape.size() == kNewPlaces.size(), "only images can be converted in another order than row-major");
  std::rotate(shape.begin() + 1, shape.begin() + 2, shape.end());
  auto move = [&](Sbp& state) { state.dim = state.is_split() ? kNewPlaces.at(state.dim) : state.dim; };
  std::ranges::for_each(buffer.layout, move);
  if (buffer.micro_batch) move(*buffer.micro_batch);
  buffer.strides.clear();
}

}  // namespace

bool is_channels_last(const Buffer& buffer, int micro_batches) {
  if (buffer.type.shape.size() != kChannelsLast.size()) return false;
  const Shape shape = buffer.largest_shape(micro_batches);
  return same_strides(shape, buffer.strides, dense_strides(shape, kChannelsLast));
}

bool moves_channels_last(const Buffer& from, const Buffer& to) { return !from.strides.empty() || !to.strides.empty(); }

std::pair<Buffer, Buffer> as_stored(Buffer from, Buffer to) {
  if (moves_channels_last(from, to)) {
    put_channels_last(from);
    put_channels_last(to);
  }
  return {std::move(from), std::move(to)};
}

}  // namespace meshwright
