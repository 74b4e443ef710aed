#pragma once

#include <array>
#include <cstdint>

namespace meshwright {

// What one rank gets of a link while all ranks use theirs.
struct Link {
  double latency_seconds = 0;
  double bytes_per_second = 0;  // In each direction.
  double overlap = 0;           // The part of a transfer's time in which the rank can compute.

  Link scaled(double speedup) const { return {latency_seconds / speedup, bytes_per_second * speedup, overlap}; }
  bool operator==(const Link&) const = default;
};

// What one device does in a second while all are busy. The defaults are round figures for one CPU core.
struct Rates {
  double ops = 5e5;  // Too small to take any time of their own.
  double matmul_flops = 80e9;
  double half_matmul_flops = 80e9;  // In 16 bits.
  double convolution_flops = 60e9;
  double attention_flops = 40e9;
  double dropout_attention_flops = 10e9;
  double random_numbers = 2e8;
  double function_values = 1e9;  // Of exp, tanh and their like.
  double cache_bytes = 30e9;     // Read or written by an op whose operands are small.
  double memory_bytes = 12e9;
  // In 16 bits. With 0, they gain as much over single precision as matmuls do.
  double half_convolution_flops = 0;
  double half_attention_flops = 0;
  double half_dropout_attention_flops = 0;
  double peak_flops = 0;     // Its maker's figure for 16 bits, if that is known. No forecast uses it.
  double offload_bytes = 0;  // To or from the next tier of memory. With 0, the back end's usual figure holds.

  bool operator==(const Rates&) const = default;
};

struct NamedRate {
  const char* name;
  double Rates::*rate;
};
constexpr std::array<NamedRate, 15> kRates = {{
    {"ops", &Rates::ops},
    {"matmul_flops", &Rates::matmul_flops},
    {"half_matmul_flops", &Rates::half_matmul_flops},
    {"convolution_flops", &Rates::convolution_flops},
    {"attention_flops", &Rates::attention_flops},
    {"dropout_attention_flops", &Rates::dropout_attention_flops},
    {"random_numbers", &Rates::random_numbers},
    {"function_values", &Rates::function_values},
    {"cache_bytes", &Rates::cache_bytes},
    {"memory_bytes", &Rates::memory_bytes},
    {"half_convolution_flops", &Rates::half_convolution_flops},
    {"half_attention_flops", &Rates::half_attention_flops},
    {"half_dropout_attention_flops", &Rates::half_dropout_attention_flops},
    {"peak_flops", &Rates::peak_flops},
    {"offload_bytes", &Rates::offload_bytes},
}};

// What a job's back end and transport can do, as they state it. No cluster file holds it.
struct Capabilities {
  bool fuses = true;                // Chains of pointwise ops, with their sums.
  bool channels_last = true;        // Its kernels keep images so.
  bool has_collectives = false;     // Its transport has its own, which pass round a ring.
  bool overlaps_recording = false;  // The script records a run during the one before, and takes no core from that.
  int matmul_tile = 0;  // Its matmuls compute squares of this side, while they load the next. 0 if they pack.
  int64_t batched_bytes =
      2 << 20;  // Of the rows that one kernel takes of several tables. A CPU keeps them in its cache.
  Link next_tier = {50e-6, 2e9, 0.5};  // The usual figures, which are a fast disk's for a CPU.

  bool operator==(const Capabilities&) const = default;
};

// What the cost model knows of a cluster, measured or described. Ranks are numbered node by node.
struct Hardware {
  int nodes = 1;
  int devices_per_node = 1;
  int64_t memory_bytes = int64_t{1} << 50;  // Of one device.
  Rates per_second;
  Link within_node = {10e-6, 4e9, 0};
  Link between_nodes = {50e-6, 1.25e9, 0.5};
  Link from_script = {300e-6, 0.4e9, 0};  // To all ranks together.
  Capabilities capabilities;
  bool has_gpus = false;  // Only a described cluster says so, and only its launcher asks.

  int ranks() const { return nodes * devices_per_node; }
  bool operator==(const Hardware&) const = default;
};

}  // namespace meshwright
