#pragma once

#include <functional>
#include <map>
#include <optional>

#include "comm/control/message.h"

// A GPU takes batches faster than a socket can carry them. So a script beside its workers leaves them in shared memory,
// and an upload only says where.
namespace meshwright {

// Uninitialised memory, which serves another batch once no blob refers to it. None if the size is too small to gain,
// too much is lent already, or the system refuses. Any thread may call these two.
std::optional<Blob> allocate_shared(size_t size);
std::optional<wire::SharedPlace> find_shared(std::span<const std::byte> bytes);

// A worker's view of that memory. It stays mapped, as the script never gives it up.
class SharedInputs {
 public:
  using Prepare = std::function<void(std::span<std::byte>)>;

  // `prepare` gets each buffer when it is first seen.
  explicit SharedInputs(Prepare prepare) : prepare_(std::move(prepare)) {}

  // Throws unless the bytes lie within a buffer that allocate_shared made.
  std::byte* find(const wire::SharedPlace& place, size_t size);

 private:
  Prepare prepare_;
  std::map<std::pair<int, int>, std::span<std::byte>> buffers_;
};

}  // namespace meshwright
