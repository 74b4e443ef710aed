// Prints one core's peak single-precision rate in GFLOP/s, from independent multiply-adds that stay in registers.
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
#endif

double measure_widest() {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512f") != 0) return measure_avx512();
  if (__builtin_cpu_supports("avx2") != 0) return measure_avx2();
#endif
  return measure<Narrow>();
}

}  // namespace

int main() {
  double best = 0;
  for (int trial = 0; trial < kTrials; ++trial) best = std::max(best, measure_widest());
  std::printf("%.1f\n", best);
}
