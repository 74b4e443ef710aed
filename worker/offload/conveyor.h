#pragma once

#include <optional>

#include "comm/collectives/streams.h"
#include "worker/offload/tiers.h"

namespace meshwright {

// One thread's way between the tiers and the device. Each call returns once its copy has ended.
class Conveyor {
 public:
  // For a device with memory of its own.
  struct Link {
    // Either way, once the compute queue has reached the mark.
    std::function<void(void* to, const void* from, size_t bytes, const Mark& after)> copy;
    std::shared_ptr<std::byte> passage;  // Pinned, for what lies in the file.
  };
  static constexpr size_t kPassageBytes = size_t{8} << 20;

  // Without a link, the device's memory is the host's.
  Conveyor(const Tiers& tiers, std::optional<Link> link, Tiers::Use use)
      : tiers_(tiers), link_(std::move(link)), use_(use) {}

  void fetch(const std::byte* from, std::span<std::byte> device, const Mark& after) const;
  void offload(std::span<const std::byte> device, std::byte* to, const Mark& after) const;

 private:
  size_t part_at(const std::byte* offloaded, size_t left) const;

  const Tiers& tiers_;
  std::optional<Link> link_;
  Tiers::Use use_;
};

}  // namespace meshwright
