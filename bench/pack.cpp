// Gives the buffers in a CSV file offsets with the planner's packer, within a limit on wall time.

#include <algorithm>
#include <charconv>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <mutex>
#include <thread>

#include "base/error.h"
#include "planner/memory/packing/packing.h"

namespace meshwright {
namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;
using Row = std::vector<std::string>;

constexpr std::chrono::milliseconds kTimeLimit{8000};
constexpr int kSearchers = 2;
constexpr double kFirstEffort = 0.25;
// Efforts grow this far only if calls keep ending early, which they do when they prove that nothing is lower.
constexpr double kEndlessEffort = 1e4;

std::string trimmed(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r";
  const size_t first = text.find_first_not_of(kSpace);
  return first == text.npos ? "" : std::string(text.substr(first, text.find_last_not_of(kSpace) + 1 - first));
}

// Fields keep their quotes, so that they can be printed as they are.
Row split_fields(std::string_view line) {
  Row fields;
  for (size_t start = 0; start <= line.size();) {
    size_t at = line.find_first_not_of(" \t", start);
    for (; at < line.size() && line[at] == '"'; ++at) {
      at = line.find('"', at + 1);
      require(at != line.npos, "a quote is not closed");
    }
    const size_t comma = std::min(line.find(',', at), line.size());
    fields.push_back(trimmed(line.substr(start, comma - start)));
    start = comma + 1;
  }
  return fields;
}

std::string unquoted(const std::string& field) {
  return field.starts_with('"') && field.ends_with('"') ? trimmed(field.substr(1, field.size() - 2)) : field;
}

class Table {
 public:
  explicit Table(const std::string& path) {
    std::ifstream file(path);
    require(file && !std::filesystem::is_directory(path), path, ": cannot open it as a file");
    std::string line;
    for (int64_t number = 1; std::getline(file, line); ++number) {
      if (number == 1 && line.starts_with("\xEF\xBB\xBF")) line.erase(0, 3);
      if (trimmed(line).empty()) continue;
      try {
        header_.empty() ? read_header(split_fields(line)) : read_row(split_fields(line));
      } catch (const Error& error) {
        fail(path, ':', number, ": ", error.what());
      }
    }
    require(!file.bad(), path, ": cannot read it");
    require(!header_.empty(), path, ":1: the file is empty; it must start with the header id,lower,upper,size");
  }

  const std::vector<Allocation>& allocations() const { return allocations_; }

  // New offsets replace any that the file had.
  void print(const Packing& packing) const {
    const size_t column = find("offset");
    auto print_row = [&](const Row& row, const auto& offset) {
      for (size_t at = 0; at < std::max(row.size(), column + 1); ++at) {
        if (at > 0) std::cout << ',';
        at == column ? std::cout << offset : std::cout << row[at];
      }
      std::cout << '\n';
    };
    print_row(header_, "offset");
    for (size_t id = 0; id < rows_.size(); ++id) print_row(rows_[id], packing.offsets[id]);
  }

 private:
  size_t find(std::string_view name) const { return std::ranges::find(names_, name) - names_.begin(); }

  void read_header(Row fields) {
    header_ = std::move(fields);
    for (const std::string& field : header_) names_.push_back(unquoted(field));
    for (const char* name : {"id", "lower", "upper", "size"}) {
      const auto count = std::ranges::count(names_, name);
      require(count == 1, "the header has ", count == 0 ? "no" : "more than one", " column '", name,
              "'; it needs id, lower, upper and size");
    }
  }

  int64_t number_in(const Row& row, std::string_view name) const {
    const std::string text = unquoted(row[find(name)]);
    int64_t value = 0;
    const auto [rest, error] = std::from_chars(text.data(), text.data() + text.size(), value);
    require(error == std::errc() && rest == text.data() + text.size(), name, " must be a 64-bit integer, not '", text,
            "'");
    return value;
  }

  void read_row(Row row) {
    require(row.size() == header_.size(), "the row has ", row.size(), " fields, but the header has ", header_.size());
    const Allocation allocation{number_in(row, "lower"), number_in(row, "upper"), number_in(row, "size")};
    require(allocation.bytes >= 0, "size (", allocation.bytes, ") is negative");
    require(allocation.lower <= allocation.upper, "upper (", allocation.upper, ") is less than lower (",
            allocation.lower, ")");
    require(allocation.bytes <= kMostAllocatedBytes - total_bytes_, "the sizes so far add up to more than ",
            kMostAllocatedBytes);
    total_bytes_ += allocation.bytes;
    allocations_.push_back(allocation);
    rows_.push_back(std::move(row));
  }

  Row header_;
  Row names_;
  std::vector<Row> rows_;
  std::vector<Allocation> allocations_;
  int64_t total_bytes_ = 0;
};

// The lowest packing so far. The searchers write it, and the main thread takes it when time is up.
class Lowest {
 public:
  explicit Lowest(Packing start) : packing_(std::move(start)) {}

  // Returns the lowest one, which is `packing` unless another searcher has done better.
  Packing exchange(Packing packing) {
    const std::scoped_lock lock(mutex_);
    if (packing.height <= packing_.height) packing_ = std::move(packing);
    return packing_;
  }

  void finish() {
    const std::scoped_lock lock(mutex_);
    finished_ = true;
    changed_.notify_all();
  }

  Packing await(Clock::time_point deadline) {
    std::unique_lock lock(mutex_);
    changed_.wait_until(lock, deadline, [&] { return finished_; });
    return packing_;
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  Packing packing_;
  bool finished_ = false;
};

// A call that is still running at the deadline is lost, so each gets half of the time that is left, at the speed of the
// call before it. No two efforts are equal, and so no call repeats another.
void keep_compressing(std::span<const Allocation> allocations, Packing packing, int64_t peak, double effort,
                      Clock::time_point deadline, Lowest& lowest) {
  while (packing.height > peak && effort < kEndlessEffort && Clock::now() < deadline) {
    const Clock::time_point start = Clock::now();
    packing = lowest.exchange(compress(allocations, std::move(packing), peak, effort));
    const Clock::time_point now = Clock::now();
    effort *= std::min(Seconds(deadline - now) / Seconds(now - start) / 2, 3.0);
  }
  lowest.finish();
}

// Exits without unwinding, because the searchers may still be running.
[[noreturn]] void pack_file(const std::string& path) {
  const Clock::time_point start = Clock::now();
  const Table table(path);
  // Printing takes no longer than reading did.
  const Clock::time_point deadline = start + kTimeLimit - (Clock::now() - start);
  const int64_t peak = live_peak(table.allocations());
  const Packing first = pack(table.allocations());
  Lowest lowest(first);
  for (int searcher = 1; searcher <= kSearchers; ++searcher) {
    std::thread([&, searcher] {
      keep_compressing(table.allocations(), first, peak, searcher * kFirstEffort, deadline, lowest);
    }).detach();
  }
  table.print(lowest.await(deadline));
  if (!std::cout.flush()) std::cerr << "bench/pack: cannot write to standard output\n";
  std::_Exit(std::cout ? 0 : 1);
}

}  // namespace
}  // namespace meshwright

int main(int count, char** arguments) {
  if (count != 2) {
    std::cerr << "usage: bench/pack FILE.csv\n";
    return 2;
  }
  std::ios::sync_with_stdio(false);
  try {
    meshwright::pack_file(arguments[1]);
  } catch (const std::exception& error) {
    std::cerr << "bench/pack: " << error.what() << '\n';
    return 1;
  }
}
