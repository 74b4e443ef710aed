#include "worker/offload/conveyor.h"

#include <algorithm>

namespace meshwright {

size_t Conveyor::part_at(const std::byte* offloaded, size_t left) const {
  return std::min(left, tiers_.is_in_host_memory(offloaded) ? tiers_.pinned_from(offloaded) : kPassageBytes);
}

void Conveyor::fetch(const std::byte* from, std::span<std::byte> device, const Mark& after) const {
  if (!link_) return tiers_.read(from, device);
  const bool is_pinned = tiers_.is_in_host_memory(from);
  for (size_t done = 0, part = 0; done < device.size(); done += part) {
    part = part_at(from + done, device.size() - done);
    if (!is_pinned) tiers_.read(from + done, {link_->passage.get(), part});
    link_->copy(&device[done], is_pinned ? from + done : link_->passage.get(), part, after);
  }
}

void Conveyor::offload(std::span<const std::byte> device, std::byte* to, const Mark& after) const {
  if (!link_) return tiers_.write(to, device, use_);
  const bool is_pinned = tiers_.is_in_host_memory(to);
  for (size_t done = 0, part = 0; done < device.size(); done += part) {
    part = part_at(to + done, device.size() - done);
    link_->copy(is_pinned ? to + done : link_->passage.get(), &device[done], part, after);
    if (!is_pinned) tiers_.write(to + done, {link_->passage.get(), part}, use_);
  }
}

}  // namespace meshwright
