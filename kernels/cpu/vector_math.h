#pragma once

// For files whose loops the compiler is to vectorise.
#include <cmath>

// The C library has vector versions of these, but declares them only to code that gives up on infinities.
#ifdef MESHWRIGHT_HAS_VECTOR_MATH
// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {
[[gnu::simd("notinbranch")]] float expf(float) noexcept;
[[gnu::simd("notinbranch")]] float logf(float) noexcept;
[[gnu::simd("notinbranch")]] float tanhf(float) noexcept;
[[gnu::simd("notinbranch")]] float erff(float) noexcept;
[[gnu::simd("notinbranch")]] float powf(float, float) noexcept;
[[gnu::simd("notinbranch")]] double exp(double) noexcept;
[[gnu::simd("notinbranch")]] double log(double) noexcept;
[[gnu::simd("notinbranch")]] double tanh(double) noexcept;
[[gnu::simd("notinbranch")]] double erf(double) noexcept;
[[gnu::simd("notinbranch")]] double pow(double, double) noexcept;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
#endif

#if defined(__x86_64__) && !defined(__clang__)
#define MESHWRIGHT_FOR_EACH_WIDTH [[gnu::flatten, gnu::target_clones("avx512f", "avx2", "default")]]
// To the compiler, AVX2 does not imply fused multiplications.
#define MESHWRIGHT_FOR_EACH_FMA [[gnu::flatten, gnu::target_clones("avx512f", "fma", "default")]]
#else
#define MESHWRIGHT_FOR_EACH_FMA [[gnu::flatten]]
#define MESHWRIGHT_FOR_EACH_WIDTH [[gnu::flatten]]
#endif
