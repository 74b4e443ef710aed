#include "launch/client/order.h"

#include <algorithm>

namespace meshwright {

bool Program::ends_step() const { return segment >= 0 && std::ranges::any_of(outputs, &Port::weight); }

Blob Upload::bytes() const {
  const std::lock_guard lock(mutex_);
  if (!file_) return memory_;
  Blob bytes = Blob::allocate(size_);
  file_->read_at(offset_, bytes.bytes);
  return bytes;
}

void Upload::spill(std::shared_ptr<const Descriptor> file, int64_t offset) {
  file->write_at(offset, bytes().bytes);
  const std::lock_guard lock(mutex_);
  file_ = std::move(file);
  offset_ = offset;
  memory_ = {};
}

bool KnownPlan::leaves_room_for(const std::vector<int64_t>& held_bytes) const {
  return std::ranges::equal(held_bytes, spare_bytes, std::less_equal());
}

}  // namespace meshwright
