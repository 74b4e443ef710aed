#pragma once

#include <cstddef>
#include <cstdint>

// The host GPU's memory. Where the processor has protection keys, a thread that touches it without an Access crashes,
// as it would on a real one.
namespace meshwright::host_gpu {

constexpr size_t kMemoryBytes = size_t{8} << 30;

// False if there is not so much. A negative number gives memory back.
bool charge(int64_t bytes);
size_t free_bytes();

enum class Space : uint8_t { kPageable, kPinned, kDevice };
void note_range(const void* start, size_t bytes, Space space);
// Gives its size.
size_t forget_range(const void* start);
Space space_of(const void* address);

// Addresses with nothing behind them, not even just past the end.
void* reserve(size_t bytes);
void map(void* start, size_t bytes);
void unmap(void* start, size_t bytes);

class Access {
 public:
  Access();
  Access(const Access&) = delete;
  Access& operator=(const Access&) = delete;
  ~Access();
};

}  // namespace meshwright::host_gpu
