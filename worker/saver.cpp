#include "worker/saver.h"

namespace meshwright {
namespace {

constexpr size_t kBytesAtOnce = size_t{32} << 20;

}  // namespace

void Saver::save(std::vector<File> files, Done done) {
  const auto save = std::make_shared<Save>(Save{std::move(files), std::move(done), backend_.queues().mark()});
  const std::lock_guard lock(mutex_);
  saving_ = true;
  auto add = [&](size_t file, std::span<const std::byte> memory, int64_t offset, const Rows* only) {
    const auto piece = queue_.insert(queue_.end(), {save, file, memory, offset, only});
    if (!memory.empty()) unwritten_.emplace(memory.data(), piece);
    ++save->pieces_left;
  };
  add(0, {}, 0, nullptr);  // So that a save without any bytes ends too.
  for (size_t file = 0; file < save->files.size(); ++file) {
    const File& own = save->files[file];
    int64_t offset = own.start;
    for (size_t index = 0; index < own.pieces.size(); offset += std::ssize(own.pieces[index++]))
      add(file, own.pieces[index], offset, own.only.contains(index) ? &own.only.at(index) : nullptr);
  }
  thread_.post([this] { write_queue(); });
}

void Saver::write_queue() {
  std::unique_lock lock(mutex_);
  while (!queue_.empty()) {
    const Piece piece = queue_.front();
    lock.unlock();
    write(piece);
    lock.lock();
    if (!piece.memory.empty()) {
      auto entry = unwritten_.equal_range(piece.memory.data()).first;
      while (entry->second != queue_.begin()) ++entry;
      unwritten_.erase(entry);
    }
    queue_.pop_front();
    written_.notify_all();
    if (--piece.save->pieces_left > 0) continue;
    lock.unlock();
    piece.save->done(std::move(piece.save->opened), piece.save->problem);
    lock.lock();
  }
  saving_ = false;
}

void Saver::write(Piece piece) try {
  Save& save = *piece.save;
  if (!save.problem.empty()) return;
  while (save.opened.size() < save.files.size()) save.opened.push_back(save.files[save.opened.size()].open());
  if (piece.memory.empty()) return;
  auto sink = [&](std::span<const std::byte> part) {
    for (size_t done = 0; done < part.size(); done += kBytesAtOnce) {
      save.opened[piece.file].write_at(piece.offset + static_cast<int64_t>(done),
                                       part.subspan(done, std::min(kBytesAtOnce, part.size() - done)));
      on_progress_();
    }
    piece.offset += std::ssize(part);
  };
  const bool is_offloaded = tiers_ != nullptr && tiers_->holds(piece.memory.data());
  is_offloaded ? read_offloaded(piece, sink) : backend_.read_out(piece.memory, save.made, sink);
} catch (const std::exception& error) {
  piece.save->problem = error.what();
}

void Saver::read_offloaded(const Piece& piece, const Backend::Sink& sink) const {
  if (piece.only == nullptr) {
    std::vector<std::byte> passage(std::min(piece.memory.size(), Conveyor::kPassageBytes));
    for (size_t done = 0; done < piece.memory.size(); done += passage.size()) {
      const std::span part = std::span(passage).first(std::min(passage.size(), piece.memory.size() - done));
      tiers_->read(&piece.memory[done], part);
      sink(part);
    }
    return;
  }
  const auto& [numbers, addresses, bytes_each, recipe, owners] = *piece.only;
  sink(std::as_bytes(std::span(numbers)));
  const size_t at_once = Conveyor::kPassageBytes / (bytes_each + sizeof(Tiers::Row)) + 1;
  for (size_t done = 0; done < numbers.size(); done += at_once) {
    std::vector<Tiers::Row> rows(std::min(at_once, numbers.size() - done));
    std::vector<std::byte> passage(rows.size() * bytes_each);
    for (size_t index = 0; index < rows.size(); ++index)
      rows[index] = {addresses[done + index], &passage[index * bytes_each]};
    tiers_->read_rows(rows, bytes_each);
    sink(passage);
  }
  sink(recipe);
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
