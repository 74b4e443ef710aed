// Prints one core's peak rates in GFLOP/s, from independent multiply-adds that stay in registers: in single precision,
// and with AVX-512's dot products of bf16, or else 0. It leaves out AMX.
#if defined(__x86_64__)
#include <immintrin.h>
#endif

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>

namespace {

constexpr int kChains = 12;
constexpr int kIterations = 5'000'000;
constexpr int kTrials = 20;

using Narrow = float __attribute__((vector_size(16)));
using Middle = float __attribute__((vector_size(32)));
using Wide = float __attribute__((vector_size(64)));

volatile float opaque = 1;

template <class Vector>
[[gnu::always_inline]] inline double measure() {
  const auto start = std::chrono::steady_clock::now();
  const Vector factor = Vector{} + 0.5F * opaque;
  std::array<Vector, kChains> chains;
  for (Vector& chain : chains) chain = Vector{} + opaque;
  for (int iteration = 0; iteration < kIterations; ++iteration) {
#pragma GCC unroll 12
    for (Vector& chain : chains) chain = chain * factor + factor;
  }
  for (const Vector& chain : chains) opaque = chain[0];
  const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
  return 2.0 * sizeof(Vector) / sizeof(float) * kChains * kIterations / seconds.count() / 1e9;
}

#if defined(__x86_64__)
[[gnu::target("avx512f")]] double measure_avx512() { return measure<Wide>(); }
[[gnu::target("avx2,fma")]] double measure_avx2() { return measure<Middle>(); }

[[gnu::target("avx512f,avx512bf16")]] double measure_dot_products() {
  const auto start = std::chrono::steady_clock::now();
  const __m512bh factor = _mm512_cvtne2ps_pbh(_mm512_set1_ps(opaque), _mm512_set1_ps(opaque));
  std::array<Wide, 2 * kChains> chains;  // These take longer than a multiply-add.
  for (Wide& chain : chains) chain = Wide{} + opaque;
  for (int iteration = 0; iteration < kIterations / 2; ++iteration) {
#pragma GCC unroll 24
    for (Wide& chain : chains) chain = _mm512_dpbf16_ps(chain, factor, factor);
  }
  for (const Wide& chain : chains) opaque = chain[0];
  const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
  return 4.0 * sizeof(Wide) / sizeof(float) * kChains * kIterations / seconds.count() / 1e9;
}
#endif

double measure_widest() {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512f") != 0) return measure_avx512();
  if (__builtin_cpu_supports("avx2") != 0) return measure_avx2();
#endif
  return measure<Narrow>();
}

double measure_bfloat16() {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512bf16") != 0) return measure_dot_products();
#endif
  return 0;
}

}  // namespace

int main() {
  for (const auto measure : {measure_widest, measure_bfloat16}) {
    double best = 0;
    for (int trial = 0; trial < kTrials; ++trial) best = std::max(best, measure());
    std::printf("%.1f\n", best);
  }
}
