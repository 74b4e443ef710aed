#pragma once

#include <condition_variable>
#include <filesystem>
#include <mutex>

#include "client/dispatch/stored.h"
#include "client/dispatch/uplink.h"

namespace meshwright {

// One checkpoint's shards, as the workers write them. Each distinct piece is written once, by a rank that holds it,
// into a safetensors file of that rank's. Any thread may call it.
class CheckpointWriter {
 public:
  struct Request {
    std::filesystem::path folder;  // New, and with a name that no other machine has by chance.
    std::string stem;              // Of the shards' names.
    uint32_t mode = 0;
    int64_t shard_bytes = 0;
    std::vector<std::string> keys;  // By value.
  };

  CheckpointWriter(int64_t id, Request request, std::vector<Handle> handles, Uplink& uplink, double patience)
      : id_(id), request_(std::move(request)), handles_(std::move(handles)), uplink_(uplink), patience_(patience) {}
  CheckpointWriter(const CheckpointWriter&) = delete;
  CheckpointWriter& operator=(const CheckpointWriter&) = delete;
  ~CheckpointWriter();

  const std::vector<Handle>& handles() const { return handles_; }
  // Gives the uplink's present workers their orders, unless earlier ones have finished. No value may be partial.
  void begin(const std::vector<Holdings::Held>& values);
  void hear(int attempt, int rank, const wire::ShardsWrittenT& answer);
  void abandon(const std::string& reason);

  // Nothing unless the workers finish within `patience`. It then fetches the shards of those that do not see the
  // folder, and gives JSON: the `shards` and, by key, the `parts`, both as in a manifest. Throws, naming the node, if
  // one failed.
  std::optional<std::string> finish(std::chrono::milliseconds patience);

 private:
  struct Piece {
    size_t value = 0;
    Region region;
    DType dtype = DType::kFloat32;
    int64_t bytes = 0;
  };
  struct Shard {
    std::string name;
    std::vector<Piece> pieces;
    int64_t bytes = 0;
  };
  // What one attempt's workers have been told, and have answered.
  struct Round {
    Roster roster;
    std::vector<std::vector<Shard>> shards;  // By rank.
    std::map<int, wire::ShardsWrittenT> answers;

    bool is_answered() const { return !shards.empty() && answers.size() == shards.size(); }
  };

  std::vector<std::vector<Shard>> deal(const std::vector<Holdings::Held>& values, int ranks) const;
  std::vector<uint8_t> header_of(const Shard& shard) const;
  void fetch_from_shelves(const Round& round) const;
  std::string describe(const Round& round) const;

  const int64_t id_;
  const Request request_;
  const std::vector<Handle> handles_;
  Uplink& uplink_;
  const double patience_;

  std::mutex mutex_;  // Guards what follows.
  std::condition_variable changed_;
  Round round_;
  std::optional<std::string> failure_;
};

}  // namespace meshwright
