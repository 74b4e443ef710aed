#include "client/files/checkpoint_writer.h"

#include <fcntl.h>
#include <unistd.h>
#include <algorithm>
#include <cstring>
#include <iomanip>
#include <nlohmann/json.hpp>

#include "comm/collectives/link_error.h"
#include "comm/files/remote_files.h"

namespace meshwright {

namespace {

using Json = nlohmann::json;

constexpr size_t kHeaderAlignment = 8;
// The launcher notices a lost node, halts the others and starts new workers within so many of its timeouts.
constexpr double kTimeoutsOfRecovery = 4;

// A complex tensor is stored as pairs of reals.
const char* safetensors_name(DType dtype) {
  static const std::map<std::string, const char*> names = {{"u8", "U8"},
                                                           {"u16", "U16"},
                                                           {"u32", "U32"},
                                                           {"u64", "U64"},
                                                           {"i8", "I8"},
                                                           {"i16", "I16"},
                                                           {"i32", "I32"},
                                                           {"i64", "I64"},
                                                           {"f16", "F16"},
                                                           {"bf16", "BF16"},
                                                           {"f32", "F32"},
                                                           {"f64", "F64"},
                                                           {"c64", "F32"},
                                                           {"c128", "F64"},
                                                           {"bool", "BOOL"},
                                                           {"e5m2", "F8_E5M2"},
                                                           {"e4m3", "F8_E4M3"},
                                                           {"uz_e5m2", "F8_E5M2FNUZ"},
                                                           {"uz_e4m3", "F8_E4M3FNUZ"}};
  return names.at(concat(dtype));
}

}  // namespace

CheckpointWriter::~CheckpointWriter() {
  wire::DiscardT order;
  order.name = request_.stem;
  order.is_prefix = true;
  uplink_.send_to_nodes(Message(std::move(order)));
}

std::vector<std::vector<CheckpointWriter::Shard>> CheckpointWriter::deal(const std::vector<Holdings::Held>& values,
                                                                         int ranks) const {
  std::vector<std::vector<Shard>> shards(ranks);
  std::vector<int64_t> loads(ranks);
  for (size_t value = 0; value < values.size(); ++value) {
    const auto& [type, placement, weight, parked] = values[value];
    std::map<int, int> writers;  // By original: of the ranks with that piece, the one with the least to write.
    for (int rank = placement.mesh.first; placement.mesh.contains(rank); ++rank) {
      int& writer = writers.try_emplace(original_of(placement, rank), rank).first->second;
      if (loads[rank] < loads[writer]) writer = rank;
    }
    for (const auto& [original, rank] : writers) {
      Piece piece{value, piece_of(type.shape, placement.layout, placement.mesh, rank), type.dtype};
      piece.bytes = product(shape_of(piece.region)) * item_size(type.dtype);
      if (piece.bytes == 0) continue;
      if (shards[rank].empty() || shards[rank].back().bytes + piece.bytes > request_.shard_bytes)
        shards[rank].emplace_back();
      shards[rank].back().bytes += piece.bytes;
      loads[rank] += piece.bytes;
      shards[rank].back().pieces.push_back(std::move(piece));
    }
  }
  return shards;
}

std::vector<uint8_t> CheckpointWriter::header_of(const Shard& shard) const {
  Json entries = {{"__metadata__", {{"format", "pt"}}}};
  int64_t end = 0;
  for (const Piece& piece : shard.pieces) {
    Shape shape = shape_of(piece.region);
    if (is_complex(piece.dtype)) shape.push_back(2);
    entries[request_.keys[piece.value]] = {
        {"dtype", safetensors_name(piece.dtype)}, {"shape", shape}, {"data_offsets", {end, end + piece.bytes}}};
    end += piece.bytes;
  }
  std::string text = entries.dump();
  text.append(-text.size() % kHeaderAlignment, ' ');
  std::vector<uint8_t> header;
  for (size_t byte = 0; byte < sizeof(uint64_t); ++byte) header.push_back(text.size() >> 8 * byte);
  header.insert(header.end(), text.begin(), text.end());
  return header;
}

void CheckpointWriter::begin(const std::vector<Holdings::Held>& values) {
  const std::lock_guard lock(mutex_);
  auto is_on_shelf = [](const auto& entry) { return entry.second.on_shelf; };
  if (failure_ || (round_.is_answered() && std::ranges::none_of(round_.answers, is_on_shelf))) return;
  const Roster& roster = uplink_.roster();
  round_ = {roster, deal(values, roster.ranks())};
  // A rank with nothing to write answers too, which shows that no earlier run has failed there.
  for (int rank = 0; rank < roster.ranks(); ++rank) {
    wire::WriteShardsT order;
    order.save = id_;
    order.folder = request_.folder;
    order.mode = request_.mode;
    for (Shard& shard : round_.shards[rank]) {
      // The widest elements first, so that each tensor is aligned.
      std::ranges::stable_sort(shard.pieces, std::greater(), [](const Piece& piece) { return item_size(piece.dtype); });
      auto file = std::make_unique<wire::ShardOrderT>();
      file->name = shard.name = concat(request_.stem, '-', std::setfill('0'), std::setw(5), rank, '-', roster.attempt,
                                       '-', order.shards.size(), ".safetensors");
      file->header = header_of(shard);
      shard.bytes += std::ssize(file->header);
      for (const Piece& piece : shard.pieces) file->handles.push_back(handles_[piece.value]);
      order.shards.push_back(std::move(file));
    }
    uplink_.send_to_rank(Message(std::move(order), rank));
  }
  changed_.notify_all();
}

void CheckpointWriter::hear(int attempt, int rank, const wire::ShardsWrittenT& answer) {
  const std::lock_guard lock(mutex_);
  if (attempt == round_.roster.attempt) round_.answers[rank] = answer;
  changed_.notify_all();
}

void CheckpointWriter::abandon(const std::string& reason) {
  const std::lock_guard lock(mutex_);
  failure_ = reason;
  changed_.notify_all();
}

std::optional<std::string> CheckpointWriter::finish(std::chrono::milliseconds patience) {
  std::unique_lock lock(mutex_);
  const bool has_ended = changed_.wait_for(lock, patience, [&] { return failure_ || round_.is_answered(); });
  if (failure_) fail(*failure_);
  const Round round = has_ended ? round_ : Round();
  lock.unlock();
  if (!has_ended) {
    uplink_.newest_roster();  // It throws once the job has failed.
    return std::nullopt;
  }
  for (const auto& [rank, answer] : round.answers) {
    require(answer.problem.empty(), round.roster.name(round.roster.node_of(rank), rank),
            " cannot write its shard: ", answer.problem);
  }
  auto has_begun_again = [&] { return round_.roster.attempt != round.roster.attempt; };
  try {
    fetch_from_shelves(round);
  } catch (const LinkError&) {
    lock.lock();
    if (changed_.wait_for(lock, std::chrono::duration<double>(kTimeoutsOfRecovery * patience_), has_begun_again))
      return std::nullopt;
    throw;
  }
  lock.lock();
  if (has_begun_again()) return std::nullopt;
  failure_ = "it has finished";
  return describe(round);
}

void CheckpointWriter::fetch_from_shelves(const Round& round) const {
  std::optional<RemoteFiles> remote;
  const Blob buffer = Blob::allocate(kTensorPartBytes);
  for (const auto& [rank, answer] : round.answers) {
    if (!answer.on_shelf) continue;
    if (!remote) {
      const wire::RosterT terms = uplink_.newest_roster();
      remote.emplace(Secret::from_bytes(terms.key, terms.job), 2 * patience_);
    }
    for (const Shard& shard : round.shards[rank]) {
      const std::filesystem::path path = request_.folder / shard.name;
      const Descriptor file(open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, request_.mode));
      if (!file.valid()) fail(std::strerror(errno));
      for (int64_t done = 0; done < shard.bytes; done += kTensorPartBytes) {
        const std::span<std::byte> part = buffer.bytes.first(std::min(kTensorPartBytes, shard.bytes - done));
        remote->read(concat(round.roster.nodes[round.roster.node_of(rank)]), shard.name, done, part);
        file.write_at(done, part);
      }
      if (fsync(file.get()) != 0) fail(std::strerror(errno));
    }
  }
}

std::string CheckpointWriter::describe(const Round& round) const {
  Json shards = Json::array();
  Json parts = Json::object();
  for (const auto& [rank, answer] : round.answers) {
    for (size_t index = 0; const Shard& shard : round.shards[rank]) {
      shards.push_back({{"file", shard.name}, {"bytes", shard.bytes}, {"sha256", answer.sha256.at(index++)}});
      for (const Piece& piece : shard.pieces) {
        Json region = Json::array();
        for (const std::vector<Run>& runs : piece.region) {
          Json& ranges = region.emplace_back(Json::array());
          for (const Run& run : runs) ranges.push_back({run.start, run.end()});
        }
        parts[request_.keys[piece.value]].push_back({{"file", shard.name}, {"region", std::move(region)}});
      }
    }
  }
  return Json{{"shards", std::move(shards)}, {"parts", std::move(parts)}}.dump();
}

}  // namespace meshwright
