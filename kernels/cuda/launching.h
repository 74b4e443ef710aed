#pragma once

#include <ATen/core/TensorBase.h>

#include "kernels/cuda/gpu.h"

// The host's side of the conventions in common.cuh.
namespace meshwright {

constexpr int64_t kBlockThreads = 256;
// The widest load of one thread.
constexpr int64_t kVectorBytes = 16;

inline int64_t parts_of(int64_t total, int64_t each) { return (total + each - 1) / each; }
inline Gpu::Grid grid_for(int64_t threads) { return {parts_of(threads, kBlockThreads), 1, kBlockThreads}; }

inline int64_t word_of(const void* address) { return reinterpret_cast<intptr_t>(address); }
inline int64_t word_of(const at::TensorBase& tensor) { return word_of(tensor.const_data_ptr()); }

// A type that can count a good way past `largest`.
inline const char* index_name(int64_t largest) { return largest < INT32_MAX ? "unsigned" : "int64_t"; }

// As in ir/elements.h, a complex number counts as two reals.
inline const char* format_name(DType dtype) {
  switch (dtype) {
    case DType::kBool:
      return "Plain<bool>";
    case DType::kUInt8:
      return "Plain<unsigned char>";
    case DType::kInt8:
      return "Plain<signed char>";
    case DType::kInt16:
      return "Plain<short>";
    case DType::kInt32:
      return "Plain<int>";
    case DType::kInt64:
      return "Plain<int64_t>";
    case DType::kFloat16:
      return "Float16";
    case DType::kBFloat16:
      return "BFloat16";
    case DType::kFloat32:
    case DType::kComplex64:
      return "Plain<float>";
    default:
      return "Plain<double>";
  }
}

}  // namespace meshwright
