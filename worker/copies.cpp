#include "worker/copies.h"

#include <ATen/ops/empty.h>
#include "ir/elements.h"
#include "worker/routing/peer_wait.h"

namespace meshwright {

std::shared_ptr<const Route> Copies::sum_along(int axis, const TensorType& type) const {
  std::vector<Buffer> ends(2, {type, Layout(mesh_.axes.size()), mesh_});
  ends[0].layout[axis] = Sbp::partial();
  return std::make_shared<const Route>(ends, Boxing{BoxingKind::kAllReduce, axis, {{0, 1}}}, Seat{rank_},
                                       queues_.style());
}

std::vector<std::shared_ptr<const Route>> Copies::routes() const {
  std::vector<std::shared_ptr<const Route>> routes;
  for (int axis = 0; axis < std::ssize(mesh_.axes); ++axis) routes.push_back(sum_along(axis, {DType::kFloat32, {1}}));
  return routes;
}

// The first copy is added to zeros. Where the transport gathers the terms of that sum, it gets them in parts.
void Copies::equalise(const Buffer& buffer, const at::Tensor& piece) {
  const DType dtype = lacks_format(buffer.type.dtype) ? DType::kUInt8 : buffer.type.dtype;
  const at::Tensor flat = piece.as_strided({piece.numel()}, {1}).view(static_cast<at::ScalarType>(dtype));
  const int64_t most =
      is_floating(dtype) ? flat.numel() : Boxing::kMostGatheredTerms / 2 / mesh_.ranks() / item_size(dtype);
  for (int axis = 0; axis < std::ssize(mesh_.axes); ++axis) {
    if (mesh_.axes[axis] == 1 || buffer.layout[axis] != Sbp::broadcast()) continue;
    if (mesh_.coordinate(rank_, axis) > 0) flat.zero_();
    for (const at::Tensor& part : flat.split(most)) {
      const auto route = sum_along(axis, {dtype, {part.numel()}});
      const at::Tensor scratch =
          at::empty(static_cast<int64_t>(route->scratch_bytes()), part.options().dtype(at::kByte));
      auto* bytes = static_cast<std::byte*>(part.data_ptr());
      const PeerWait waiting;
      queues_.wait(queues_.submit({route, {{bytes}, {bytes}, static_cast<std::byte*>(scratch.data_ptr())}}, false));
    }
  }
}

}  // namespace meshwright
