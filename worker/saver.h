#pragma once

#include <condition_variable>
#include <list>
#include <map>
#include <unordered_map>

#include "base/descriptor.h"
#include "base/task_thread.h"
#include "worker/backend.h"

namespace meshwright {

// Writes files on a thread of its own, straight from the tensors' memory, while the worker goes on. The worker must
// `await` a piece before it overwrites, moves or frees it.
class Saver {
 public:
  // Of an offloaded piece. Only their numbers, they themselves and the recipe are written, at the start of its place.
  struct Rows {
    std::vector<int64_t> numbers;
    std::vector<std::byte*> addresses;
    int64_t bytes_each = 0;
    std::vector<std::byte> recipe;
    std::vector<std::shared_ptr<std::byte>> owners;  // Of those addresses.
  };
  struct File {
    std::function<Descriptor()> open;
    int64_t start = 0;  // From there on the pieces follow each other.
    std::vector<std::span<const std::byte>> pieces;
    std::map<size_t, Rows> only;  // By piece.
  };
  // On the saver's thread. The problem is empty if all was written.
  using Done = std::function<void(std::vector<Descriptor> files, const std::string& problem)>;

  // Without tiers, all pieces lie on the device.
  Saver(Backend& backend, const Tiers* tiers, std::function<void()> on_progress)
      : backend_(backend), tiers_(tiers), on_progress_(std::move(on_progress)) {}

  // The pieces are written as they are after the device's work so far. It does not wait for an earlier save.
  void save(std::vector<File> files, Done done);
  // Returns once nothing that begins at this address is still to be written. Such a piece goes next.
  void await(const void* address);

 private:
  struct Save {
    std::vector<File> files;
    Done done;
    Mark made;
    size_t pieces_left = 0;
    std::vector<Descriptor> opened;
    std::string problem;
  };
  struct Piece {
    std::shared_ptr<Save> save;
    size_t file = 0;
    std::span<const std::byte> memory;
    int64_t offset = 0;
    const Rows* only = nullptr;
  };

  void write_queue();
  void write(Piece piece);
  void read_offloaded(const Piece& piece, const Backend::Sink& sink) const;

  Backend& backend_;
  const Tiers* tiers_;
  std::function<void()> on_progress_;
  std::atomic<bool> saving_ = false;
  std::mutex mutex_;  // Guards what follows.
  std::condition_variable written_;
  std::list<Piece> queue_;  // The first may be being written.
  std::unordered_multimap<const void*, std::list<Piece>::iterator> unwritten_;
  TaskThread thread_;
};

}  // namespace meshwright
