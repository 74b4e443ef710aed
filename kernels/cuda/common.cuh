#pragma once

// What every GPU kernel begins with.
#include "ir/stretch.h"

// All arguments, addresses too, come as one array of words.
#define MESHWRIGHT_KERNEL(count) \
  extern "C" __global__ void __launch_bounds__(kBlockThreads) run(const __grid_constant__ Words<count> words)

using namespace meshwright;

constexpr int kBlockThreads = 256;

template <int kCount>
struct Words {
  int64_t at[kCount];
};

template <class Index>
MESHWRIGHT_ANYWHERE Index thread_number() {
  return static_cast<Index>(blockIdx.x) * kBlockThreads + threadIdx.x;
}

// The formats of ir/elements.h, on the GPU's own instructions.
template <class T>
struct Plain {
  using Stored = T;
  static MESHWRIGHT_ANYWHERE T load(T stored) { return stored; }
  static MESHWRIGHT_ANYWHERE T store(T value) { return value; }
};

struct BFloat16 {
  using Stored = unsigned short;
  static MESHWRIGHT_ANYWHERE float load(Stored stored) { return __uint_as_float(unsigned{stored} << 16); }
  static MESHWRIGHT_ANYWHERE Stored store(float value) {
#if __CUDA_ARCH__ >= 800
    unsigned pair;  // The instruction for two numbers has several times the throughput of that for one.
    asm("cvt.rn.bf16x2.f32 %0, %1, %1;" : "=r"(pair) : "f"(value));
    return pair;
#else
    const unsigned bits = __float_as_uint(value);
    return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
  }
};

struct Float16 {
  using Stored = unsigned short;
  static MESHWRIGHT_ANYWHERE float load(Stored stored) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(stored));
    return value;
  }
  static MESHWRIGHT_ANYWHERE Stored store(float value) {
    Stored stored;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(stored) : "f"(value));
    return stored;
  }
};

// NaN wins.
template <class Number>
MESHWRIGHT_ANYWHERE Number greater_of(Number a, Number b) {
  return a >= b || a != a ? a : b;
}
template <class Number>
MESHWRIGHT_ANYWHERE Number lesser_of(Number a, Number b) {
  return a <= b || a != a ? a : b;
}

// It moves in as few instructions as it can.
template <class T, int kWidth>
struct alignas(sizeof(T) * kWidth < 16 ? sizeof(T) * kWidth : 16) Vector {
  T lanes[kWidth];
};
