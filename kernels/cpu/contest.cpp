#include "kernels/cpu/contest.h"

#include <omp.h>
#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <ctime>
#include <fstream>
#include <functional>
#include <map>

#include "ir/strides.h"
#include "kernels/cpu/contraction.h"
#include "kernels/cpu/depthwise.h"
#include "kernels/cpu/direct.h"
#include "kernels/cpu/onednn.h"
#include "kernels/cpu/verdicts.h"
#include "kernels/cpu/winograd.h"

namespace meshwright {
namespace {

// Raise it when a kernel changes so much that earlier verdicts no longer hold.
constexpr int kEdition = 6;
constexpr int64_t kLeastMultiplications = 1 << 24;
constexpr int64_t kLeastDepthwiseMultiplications = 1 << 21;  // Each takes longer.
constexpr int64_t kLongestSide = 1024;
constexpr int64_t kMostPixels = 4096;
constexpr int64_t kLargestOperand = 1 << 23;
constexpr int kMostRounds = 5;
constexpr double kEnoughSeconds = 0.06;
// Here the operands are in the cache, where fetching ahead only costs time. The direct kernels also need the least
// scratch memory.
constexpr double kMargin = 1.12;
constexpr double kBlasMargin = 1.03;  // It fetches ahead too.
// With less of its core than this, a thread has shared it, and the caches with it.
constexpr double kQuietShare = 0.85;

constexpr const char* kBlas = "blas";
constexpr const char* kDirect = "direct";
constexpr const char* kOneDnn = "onednn";
constexpr const char* kWinograd = "winograd";

using Entrant = std::shared_ptr<const Primitive>;

struct Heat {
  std::map<std::string, Entrant> entrants;  // Null for one that cannot take part.
  std::array<int64_t, 3> floats;            // Of the two inputs and the result.
};

// It is no part of the job's memory, and returns to the system at once.
std::shared_ptr<float> filled(int64_t floats) {
  const size_t bytes = (floats + 1) * sizeof(float);
  void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  require(start != MAP_FAILED, "the system has no ", bytes >> 20, " MiB in which to time a kernel");
  madvise(start, bytes, MADV_HUGEPAGE);
  std::fill_n(static_cast<float*>(start), floats, 0.5F);
  return {static_cast<float*>(start), [bytes](float* memory) { munmap(memory, bytes); }};
}

double seconds_on(clockid_t clock) {
  timespec now{};
  clock_gettime(clock, &now);
  return static_cast<double>(now.tv_sec) + 1e-9 * static_cast<double>(now.tv_nsec);
}

// A single thread's own time leaves out what other processes take of its core.
double seconds_now() { return seconds_on(omp_get_max_threads() == 1 ? CLOCK_THREAD_CPUTIME_ID : CLOCK_MONOTONIC); }

std::filesystem::path winner_of(Heat heat) {
  std::erase_if(heat.entrants, [](const auto& entry) { return !entry.second; });
  if (heat.entrants.size() == 1) return heat.entrants.begin()->first;
  const std::array operands = {filled(heat.floats[0]), filled(heat.floats[1]), filled(heat.floats[2])};
  size_t scratch_bytes = 0;
  for (const auto& entry : heat.entrants) scratch_bytes = std::max(scratch_bytes, entry.second->scratch_bytes());
  const auto scratch = filled(static_cast<int64_t>(scratch_bytes / sizeof(float)));
  const std::array<const void*, 2> inputs = {operands[0].get(), operands[1].get()};
  std::pair<double, std::string> best = {INFINITY, kDirect};
  const double began = seconds_on(CLOCK_MONOTONIC);
  const double used = seconds_on(CLOCK_THREAD_CPUTIME_ID);
  const double end = seconds_now() + kEnoughSeconds;
  for (int round = 0; round < 2 || (round < kMostRounds && seconds_now() < end); ++round) {
    for (const auto& [name, entrant] : heat.entrants) {
      const double start = seconds_now();
      entrant->run(inputs, operands[2].get(), reinterpret_cast<std::byte*>(scratch.get()));
      const double margin = name == kBlas ? kBlasMargin : kMargin;
      best = std::min(best, {(seconds_now() - start) * (name == kDirect ? 1 : margin), name});
    }
  }
  const double share = (seconds_on(CLOCK_THREAD_CPUTIME_ID) - used) / (seconds_on(CLOCK_MONOTONIC) - began);
  return std::filesystem::path(share < kQuietShare ? verdicts::kDoubtful : "") / best.second;
}

// Empty if it cannot be made.
std::filesystem::path make_verdict_folder() {
  if (verdicts::folder().empty()) return {};
  std::ifstream facts("/proc/cpuinfo");
  std::string processor;
  for (std::string line; std::getline(facts, line) && !line.empty();) {
    if (line.starts_with("model") || line.starts_with("cpu family") || line.starts_with("CPU part")) processor += line;
  }
  const std::filesystem::path folder =
      verdicts::folder() / concat(kEdition, '-', std::hash<std::string>()(processor), '-',
                                  static_cast<int>(widest_lanes()), '-', onednn::version(), '-', omp_get_max_threads());
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  return error ? std::filesystem::path() : folder;
}

// A verdict is a symbolic link, which appears whole and cannot be made twice.
std::string verdict_on(const std::string& kind, const std::function<Heat()>& prepare) {
  static const std::filesystem::path folder = make_verdict_folder();
  static std::map<std::string, std::string> known;
  if (folder.empty()) return kDirect;
  if (const auto found = known.find(kind); found != known.end()) return found->second;
  std::error_code ignored;
  if (!std::filesystem::is_symlink(folder / kind, ignored))
    std::filesystem::create_symlink(winner_of(prepare()), folder / kind, ignored);
  return known[kind] = std::filesystem::read_symlink(folder / kind, ignored).filename();
}

int size_class(int64_t size) { return std::bit_width(static_cast<uint64_t>(size - 1)); }

Array resized(const Array& array, Shape shape) {
  Ints strides = dense_strides(shape, array.strides);
  return {std::move(shape), std::move(strides)};
}

Array clipped(const Array& matrices) {
  Shape shape = matrices.shape;
  for (int64_t& side : shape) side = std::min(side, kLongestSide);
  if (shape.size() == 3) shape[0] = std::min<int64_t>(shape[0], 2);
  return resized(matrices, shape);
}

std::string kind_of(const Array& array) {
  std::string kind;
  for (size_t dim = 0; dim < array.shape.size(); ++dim)
    kind += concat(size_class(array.shape[dim]), array.strides[dim] == 1 ? '_' : 'x');
  return kind;
}

Entrant own_convolution(const Convolution& problem) {
  const Entrant depthwise = depthwise_convolution(problem);
  return depthwise ? depthwise : direct_convolution(problem);
}

// With a window of one pixel and the channels innermost, each pass is a matmul of its inputs. Null for any other.
Entrant convolution_on(Blas blas, const Convolution& problem) {
  const int64_t filters = problem.y.shape[1];
  const int64_t channels = problem.x.shape[1];
  const int64_t pixels = product(problem.y.shape) / filters;
  auto is_by_rows = [](Array moved) {
    for (Ints* list : {&moved.shape, &moved.strides}) std::rotate(list->begin() + 1, list->begin() + 2, list->end());
    return same_strides(moved.shape, moved.strides, {});
  };
  const bool pointwise = problem.groups == 1 && product(problem.weight.shape) == filters * channels &&
                         product(problem.stride) == 1 && std::ranges::max(problem.padding) == 0;
  if (!pointwise || !is_by_rows(problem.x) || !is_by_rows(problem.y) || !is_by_rows(problem.weight)) return nullptr;
  const Array x{{pixels, channels}, {channels, 1}};
  if (problem.pass == Convolution::Pass::kForward) return blas(x, {{channels, filters}, {1, channels}}, problem.bias);
  if (problem.pass == Convolution::Pass::kWeightGrad) return blas({{filters, pixels}, {1, filters}}, x, false);
  return blas({{pixels, filters}, {filters, 1}}, {{filters, channels}, {channels, 1}}, false);
}

}  // namespace

Entrant fastest_matmul(const Array& a, const Array& b, bool bias, Repeated repeated, Blas blas) {
  if (repeated == Repeated::kYes || product(a.shape) * b.shape.back() < kLeastMultiplications)
    return direct_matmul(a, b, bias);
  const Array left = clipped(a);
  const Array right = clipped(b);
  const std::string verdict = verdict_on(concat("matmul-", kind_of(left), '-', kind_of(right)), [&] {
    const int64_t results = product(left.shape) / left.shape.back() * right.shape.back();
    return Heat{{{kBlas, blas(left, right, false)},
                 {kDirect, direct_matmul(left, right, false)},
                 {kOneDnn, onednn::matmul(left, right, false)}},
                {product(left.shape), product(right.shape), results}};
  });
  if (verdict == kBlas) return nullptr;
  const Entrant chosen = verdict == kOneDnn ? onednn::matmul(a, b, bias) : nullptr;
  return chosen ? chosen : direct_matmul(a, b, bias);
}

Entrant fastest_convolution(const Convolution& problem, Repeated repeated, Blas blas) {
  Entrant own = own_convolution(problem);
  if (!own) return onednn::convolution(problem);
  const int64_t pixels = product(std::span(problem.y.shape).subspan(2));
  Convolution sample = problem;
  sample.bias = false;
  for (Array* images : {&sample.x, &sample.y}) {
    Shape shape = images->shape;
    shape[0] = std::min(shape[0], (kMostPixels + pixels - 1) / pixels);
    *images = resized(*images, shape);
  }
  const int64_t x = product(sample.x.shape);
  const int64_t y = product(sample.y.shape);
  const int64_t weight = product(sample.weight.shape);
  const int64_t least =
      problem.groups > 1 && problem.weight.shape[1] == 1 ? kLeastDepthwiseMultiplications : kLeastMultiplications;
  if (repeated == Repeated::kYes || problem.y.shape[0] * pixels * weight < least) return own;
  Entrant winograd = winograd_convolution(problem);
  // It takes no large weights, and wins on large images.
  if (std::max({x, y, weight}) > kLargestOperand) return winograd ? winograd : own;
  Entrant as_matmul = convolution_on(blas, problem);
  std::string kind = concat("convolution-", static_cast<int>(problem.pass), winograd ? "w" : "", as_matmul ? "b-" : "-",
                            kind_of(sample.x), '-', kind_of(sample.weight), '-', kind_of(sample.y));
  for (const int64_t step : problem.dilation) kind += concat('-', step);
  const std::string verdict = verdict_on(kind, [&] {
    const std::array<std::array<int64_t, 3>, 3> by_pass = {{{x, weight, y}, {y, weight, x}, {y, x, weight}}};
    return Heat{{{kBlas, convolution_on(blas, sample)},
                 {kDirect, own_convolution(sample)},
                 {kOneDnn, onednn::convolution(sample)},
                 {kWinograd, winograd_convolution(sample)}},
                by_pass[static_cast<int>(problem.pass)]};
  });
  if (verdict == kWinograd && winograd) return winograd;
  if (verdict == kBlas && as_matmul) return as_matmul;
  const Entrant chosen = verdict == kOneDnn ? onednn::convolution(problem) : nullptr;
  return chosen ? chosen : own;
}

}  // namespace meshwright
