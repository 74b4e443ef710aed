#pragma once

#include <cstddef>
#include <memory>
#include <span>

namespace meshwright {

// A range of addresses, and the memory that can be put behind them.
class Backing {
 public:
  virtual ~Backing() = default;

  virtual std::span<std::byte> range() const = 0;
  // The range, and every offset and size below, is a multiple of it.
  virtual size_t unit() const = 0;
  // False if there is not so much.
  virtual bool commit(size_t offset, size_t bytes) = 0;
  virtual void decommit(size_t offset, size_t bytes) = 0;
  // To a lower address. The two may overlap.
  virtual void move_down(std::byte* to, const std::byte* from, size_t bytes) = 0;
};

// Only reserves the addresses, or as many of them as the system allows.
std::unique_ptr<Backing> reserve_host_memory(size_t capacity);

}  // namespace meshwright
