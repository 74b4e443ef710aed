#pragma once

#include "comm/files/data_roots.h"
#include "worker/activity.h"
#include "worker/store.h"

namespace meshwright {

// Writes a rank's pieces into snapshots and checkpoints, beside its other work, and answers once they are whole.
class FileWriter {
 public:
  FileWriter(const wire::ConfigureT& setup, int rank, const WorkerLink& link, Saver& saver, Store& store,
             Activity& activity)
      : rank_(rank),
        link_(link),
        saver_(saver),
        store_(store),
        activity_(activity),
        roots_(setup.data_roots),
        shelf_(setup.folder) {}

  void write_snapshot(const wire::SaveT& order);
  void write_shards(const wire::WriteShardsT& order);

 private:
  std::vector<std::span<const std::byte>> pieces_of(const std::vector<int64_t>& handles);
  void settle_crowded(const std::vector<int64_t>& handles);
  std::vector<wire::Changed> keep_to_changes(const wire::SaveT& order, Saver::File& file);
  // Returns its checksum.
  std::string seal(const Descriptor& shard, bool makes_durable);

  int rank_;
  const WorkerLink& link_;
  Saver& saver_;
  Store& store_;
  Activity& activity_;
  DataRoots roots_;
  std::filesystem::path shelf_;
  TaskThread sealing_;  // No update of a weight should wait behind a checksum, or for the disk.
};

}  // namespace meshwright
