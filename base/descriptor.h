#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>

namespace meshwright {

// Owns a file descriptor.
class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(other.release()) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor();

  // Both ends close on exec.
  static std::pair<Descriptor, Descriptor> socket_pair();

  bool valid() const { return number_ >= 0; }
  int get() const { return number_; }
  int release() { return std::exchange(number_, -1); }

  // Blocking. Reading returns false if the other end closes first.
  void write_all(std::span<const std::byte> bytes) const;
  bool read_all(std::span<std::byte> bytes) const;
  // For a file. Both throw with the system's reason.
  void write_at(int64_t offset, std::span<const std::byte> bytes) const;
  void read_at(int64_t offset, std::span<std::byte> bytes) const;

 private:
  int number_;
};

}  // namespace meshwright
