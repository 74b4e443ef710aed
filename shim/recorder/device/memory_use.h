#pragma once

#include <atomic>
#include <cstdint>

namespace meshwright {

// The bytes of the script's mesh storages, which is what one GPU would report as allocated. It has no lock, as a forked
// process may free the storages that it inherited.
class MemoryUse {
 public:
  // Counts its bytes for as long as it lives.
  class Claim {
   public:
    explicit Claim(int64_t bytes) : bytes_(bytes) {
      const int64_t now = current_ += bytes;
      allocated_ += bytes;
      for (int64_t seen = peak_; seen < now && !peak_.compare_exchange_weak(seen, now);) {
      }
    }
    Claim(const Claim&) = delete;
    Claim& operator=(const Claim&) = delete;
    ~Claim() {
      current_ -= bytes_;
      freed_ += bytes_;
    }

   private:
    int64_t bytes_;
  };

  static int64_t current() { return current_; }
  static int64_t peak() { return peak_; }
  static int64_t allocated() { return allocated_; }
  static int64_t freed() { return freed_; }
  static void reset_peak() { peak_ = current(); }
  static void reset_totals() { allocated_ = freed_ = 0; }

 private:
  static inline std::atomic<int64_t> current_ = 0;
  static inline std::atomic<int64_t> peak_ = 0;
  static inline std::atomic<int64_t> allocated_ = 0;
  static inline std::atomic<int64_t> freed_ = 0;
};

}  // namespace meshwright
