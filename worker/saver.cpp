#include "worker/saver.h"

#include <chrono>

namespace meshwright {
namespace {

constexpr size_t kBytesAtOnce = size_t{32} << 20;

}  // namespace

void Saver::save(Open open, const std::vector<std::span<const std::byte>>& pieces, Done done) {
  std::unique_lock lock(mutex_);
  written_.wait(lock, [&] { return !saving_; });
  saving_ = true;
  int64_t offset = 0;
  for (const std::span<const std::byte> memory : pieces) {
    if (!memory.empty()) unwritten_.emplace(memory.data(), queue_.insert(queue_.end(), {memory, offset}));
    offset += std::ssize(memory);
  }
  thread_.post([this, open = std::move(open), done = std::move(done), made = backend_.queues().mark()] {
    const auto start = std::chrono::steady_clock::now();
    std::string problem;
    try {
      write_all(open, made);
    } catch (const std::exception& error) {
      problem = error.what();
    }
    {
      const std::lock_guard ending(mutex_);
      queue_.clear();
      unwritten_.clear();
      saving_ = false;
    }
    written_.notify_all();
    done(std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count(), problem);
  });
}

void Saver::write_all(const Open& open, const Mark& made) {
  const Descriptor file = open();
  for (std::unique_lock lock(mutex_); !queue_.empty(); queue_.pop_front()) {
    Piece piece = queue_.front();
    lock.unlock();
    backend_.read_out(piece.memory, made, [&](std::span<const std::byte> part) {
      for (size_t done = 0; done < part.size(); done += kBytesAtOnce) {
        file.write_at(piece.offset + static_cast<int64_t>(done),
                      part.subspan(done, std::min(kBytesAtOnce, part.size() - done)));
        on_progress_();
      }
      piece.offset += std::ssize(part);
    });
    lock.lock();
    auto entry = unwritten_.equal_range(piece.memory.data()).first;
    while (entry->second != queue_.begin()) ++entry;
    unwritten_.erase(entry);
    written_.notify_all();
  }
}

void Saver::await(const void* address) {
  if (!saving_) return;
  std::unique_lock lock(mutex_);
  for (auto [entry, end] = unwritten_.equal_range(address); entry != end; ++entry) {
    if (entry->second != queue_.begin()) queue_.splice(std::next(queue_.begin()), queue_, entry->second);
  }
  written_.wait(lock, [&] { return !unwritten_.contains(address); });
}

}  // namespace meshwright
