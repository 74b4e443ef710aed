#include "launch/provision/calibration.h"

#include <unistd.h>

#include <algorithm>
#include <fstream>

#include "base/error.h"
#include "base/user_folders.h"
#include "configs/cluster_file.h"

namespace meshwright {
namespace {

namespace fs = std::filesystem;

constexpr std::chrono::hours kShelfLife{7 * 24};
// Figures taken while other programs held the cores are kept only briefly.
constexpr double kLeastCalm = 0.85;
constexpr std::chrono::minutes kDisturbedShelfLife{10};
// A link that differs from its cached speed by more than this factor has changed.
constexpr double kLinkTolerance = 1.5;
// The slowest node sets the pace of every forecast, and among many nodes one is likely to be caught at a bad moment. So
// if one falls below this share of the fastest, all get a second try.
constexpr double kLaggingShare = 0.85;

}  // namespace

Hardware typical_hardware(Hardware counts, bool has_gpus) {
  if (!has_gpus) return counts;
  counts.per_second = {.ops = 2.5e5,
                       .matmul_flops = 100e12,
                       .half_matmul_flops = 400e12,
                       .convolution_flops = 100e12,
                       .attention_flops = 50e12,
                       .dropout_attention_flops = 40e12,
                       .random_numbers = 3e11,
                       .function_values = 3e12,
                       .cache_bytes = 2e12,
                       .memory_bytes = 2e12};
  counts.within_node = {10e-6, 200e9, 0.9};
  counts.between_nodes = {30e-6, 10e9, 0.9};
  return counts;
}

Calibration::Calibration(const std::string& identity, const Hardware& now, bool loopback)
    : now_(now), loopback_(loopback) {
  if (cache_folder().empty()) return;
  file_ = cache_folder() / concat("cluster-", now.nodes, 'x', now.devices_per_node, '-', std::hex,
                                  std::hash<std::string>()(identity), ".yaml");
  try {
    if (fs::file_time_type::clock::now() - fs::last_write_time(file_) > kShelfLife) return;
    const Hardware stored = read_cluster_file(file_);
    if (stored.nodes != now.nodes || stored.devices_per_node != now.devices_per_node) return;
    cached_ = stored;
    cached_->memory_bytes = now.memory_bytes;
    trusted_ = loopback || now.nodes == 1;
  } catch (const std::exception&) {  // It is missing or damaged, and will be written anew.
    cached_.reset();
  }
}

void Calibration::note_rates() {
  const bool is_first = best_.empty();
  best_.resize(now_.nodes);
  for (int node = 0; node < now_.nodes; ++node) {
    for (const NamedRate& each : kRates) {
      // Ranks on one node are alike, so their differences are noise.
      double mean = 0;
      for (int rank = node * now_.devices_per_node; rank < (node + 1) * now_.devices_per_node; ++rank)
        mean += answers_[rank].per_second.*each.rate / now_.devices_per_node;
      double& best = best_[node].*each.rate;
      best = is_first ? mean : std::max(best, mean);
    }
  }
}

bool Calibration::has_laggard() const {
  return std::ranges::any_of(std::array{&Rates::matmul_flops, &Rates::convolution_flops}, [&](double Rates::*rate) {
    const auto [least, most] = std::ranges::minmax(best_, {}, rate);
    return least.*rate < kLaggingShare * most.*rate;
  });
}

// Links are timed on the slowest rank already.
Hardware Calibration::slowest() const {
  Hardware hardware = answers_.front();
  hardware.memory_bytes = now_.memory_bytes;
  for (const NamedRate& each : kRates)
    hardware.per_second.*each.rate = std::ranges::min(best_, {}, each.rate).*each.rate;
  if (!loopback_ && now_.nodes > 1) {
    hardware.from_script.bytes_per_second =
        std::min(hardware.from_script.bytes_per_second, hardware.between_nodes.bytes_per_second);
  }
  return hardware;
}

bool Calibration::add(int rank, const Hardware& measured, double calm) {
  answers_.resize(now_.ranks());
  answers_.at(rank) = measured;
  calm_ = (answered_ == 0 ? 0 : calm_) + calm / now_.ranks();
  if (++answered_ < now_.ranks()) return false;
  answered_ = 0;
  if (cached_) {
    const double ratio = measured.between_nodes.bytes_per_second / cached_->between_nodes.bytes_per_second;
    trusted_ = ratio < kLinkTolerance && ratio > 1 / kLinkTolerance;
    if (!trusted_) cached_.reset();
    return true;
  }
  const bool is_first = best_.empty();
  note_rates();
  if (is_first && has_laggard()) return true;
  cached_ = slowest();
  trusted_ = true;
  save();
  return true;
}

void Calibration::discard() const {
  std::error_code ignored;
  fs::remove(file_, ignored);
}

// A cache that cannot be written only costs the next job its second.
void Calibration::save() const {
  if (file_.empty()) return;
  std::error_code ignored;
  fs::create_directories(file_.parent_path(), ignored);
  const fs::path draft = concat(file_.string(), '.', getpid());
  if (std::ofstream(draft) << cluster_file_text(*cached_) << std::flush) fs::rename(draft, file_, ignored);
  fs::remove(draft, ignored);
  if (calm_ < kLeastCalm)
    fs::last_write_time(file_, fs::file_time_type::clock::now() - kShelfLife + kDisturbedShelfLife, ignored);
}

}  // namespace meshwright
