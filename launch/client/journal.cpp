#include "launch/client/journal.h"

#include <fcntl.h>
#include <unistd.h>

#include "comm/control/shared_inputs.h"
#include "comm/control/snapshot_files.h"

namespace meshwright {
namespace {

constexpr int64_t kUploadsInMemory = int64_t{16} << 20;
constexpr int64_t kCrowded = int64_t{96} << 20;
constexpr int64_t kMostUnspilled = int64_t{256} << 20;
// With what the allocator and the containers add.
constexpr int64_t kBytesOfAnEntry = 512;

std::shared_ptr<const Descriptor> open_nameless_file() {
  std::string name = scratch_folder() / "meshwright-journal-XXXXXX";
  auto file = std::make_shared<const Descriptor>(mkostemp(name.data(), O_CLOEXEC));
  if (file->valid()) unlink(name.c_str());
  return file;
}

}  // namespace

void Journal::append(Entry entry) {
  sizes_.memory += kBytesOfAnEntry;
  if (const auto* released = std::get_if<Released>(&entry))
    sizes_.memory += static_cast<int64_t>(released->handles.size() * sizeof(Handle));
  if (const auto* forgot = std::get_if<Forgot>(&entry)) sizes_.memory += forgot->bytes;
  if (const auto* ran = std::get_if<Ran>(&entry)) {
    const Order& order = ran->order;
    sizes_.memory += static_cast<int64_t>((order.inputs.size() + order.outputs.size()) * sizeof(Handle) +
                                          order.scalars.size() * sizeof(Scalar));
    for (const auto& upload : order.uploads) keep(upload.second);
  }
  entries_.push_back(std::move(entry));
}

void Journal::keep(const std::shared_ptr<Upload>& upload) {
  sizes_.memory += kBytesOfAnEntry;
  // Shared memory is wanted back for the next batch.
  if (sizes_.memory + upload->size() <= kUploadsInMemory && !find_shared(upload->bytes().bytes)) {
    sizes_.memory += upload->size();
    return;
  }
  if (!file_) file_ = open_nameless_file();
  sizes_.spilled += upload->size();
  const std::lock_guard lock(mutex_);
  unspilled_bytes_ += upload->size();
  thread_.post([this, weak = std::weak_ptr(upload), size = upload->size(), file = file_, offset = file_bytes_] {
    std::optional<std::string> problem;
    try {
      if (const auto wanted = weak.lock()) wanted->spill(file, offset);
    } catch (const Error& error) {
      problem = concat("the journal cannot be written to ", scratch_folder().string(), " (", error.what(), ')');
    }
    const std::lock_guard ending(mutex_);
    unspilled_bytes_ -= size;
    if (problem) problem_ = problem;
    spilled_.notify_all();
  });
  file_bytes_ += upload->size();
}

bool Journal::is_crowded() const { return sizes_.memory > kCrowded; }

std::optional<std::string> Journal::await_disk() {
  std::unique_lock lock(mutex_);
  spilled_.wait(lock, [&] { return unspilled_bytes_ <= kMostUnspilled; });
  return std::exchange(problem_, std::nullopt);
}

void Journal::mark() {
  marked_entries_ = entries_.size();
  marked_sizes_ = sizes_;
  file_.reset();
  file_bytes_ = 0;
}

void Journal::drop_before_mark() {
  entries_.erase(entries_.begin(), entries_.begin() + static_cast<ptrdiff_t>(std::exchange(marked_entries_, 0)));
  sizes_.memory -= std::exchange(marked_sizes_.memory, 0);
  sizes_.spilled -= std::exchange(marked_sizes_.spilled, 0);
}

}  // namespace meshwright
