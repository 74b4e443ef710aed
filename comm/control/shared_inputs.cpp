#include "comm/control/shared_inputs.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstring>
#include <filesystem>
#include <list>
#include <mutex>

#include "base/descriptor.h"

namespace meshwright {
namespace {

constexpr const char* kSharedName = "meshwright-inputs";
constexpr size_t kLeastShared = size_t{256} << 10;
constexpr size_t kMostShared = size_t{2} << 30;
constexpr size_t kMostSharedBuffers = 64;

std::string path_of_descriptor(int process, int number) { return concat("/proc/", process, "/fd/", number); }

std::span<std::byte> map_shared(const Descriptor& file, size_t size) {
  void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  return start == MAP_FAILED ? std::span<std::byte>() : std::span(static_cast<std::byte*>(start), size);
}

class SharedBuffers {
 public:
  static SharedBuffers& get() {
    static auto& buffers = *new SharedBuffers();
    return buffers;
  }

  std::optional<Blob> lend(size_t size) {
    const size_t rounded = std::bit_ceil(size);
    const std::lock_guard lock(mutex_);
    auto suits = [&](const Entry& entry) { return entry.bytes.size() == rounded && !entry.lent; };
    const auto idle = std::ranges::find_if(entries_, suits);
    Entry* entry = idle == entries_.end() ? add(rounded) : &*idle;
    if (entry == nullptr) return std::nullopt;
    entry->lent = true;
    return Blob{std::shared_ptr<Entry>(entry, [](Entry* back) { back->lent = false; }), entry->bytes.first(size)};
  }

  std::optional<wire::SharedPlace> find(const std::byte* start) {
    const std::lock_guard lock(mutex_);
    for (const Entry& entry : entries_) {
      if (std::less()(start, entry.bytes.data()) || std::less()(&entry.bytes.back(), start)) continue;
      return wire::SharedPlace(getpid(), entry.file.get(), start - entry.bytes.data());
    }
    return std::nullopt;
  }

 private:
  struct Entry {
    Descriptor file;
    std::span<std::byte> bytes;
    std::atomic<bool> lent = false;
  };

  Entry* add(size_t size) {
    // Others may open this process's files only if it is dumpable.
    if (total_ + size > kMostShared || entries_.size() == kMostSharedBuffers || prctl(PR_GET_DUMPABLE) != 1) {
      return nullptr;
    }
    Descriptor file(memfd_create(kSharedName, MFD_CLOEXEC | MFD_ALLOW_SEALING));
    const bool usable = file.valid() && ftruncate(file.get(), static_cast<off_t>(size)) == 0 &&
                        fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK) == 0 &&
                        access(path_of_descriptor(getpid(), file.get()).c_str(), R_OK | W_OK) == 0;
    const std::span<std::byte> bytes = usable ? map_shared(file, size) : std::span<std::byte>();
    if (bytes.empty()) return nullptr;
    total_ += size;
    Entry& entry = entries_.emplace_back();
    entry.file = std::move(file);
    entry.bytes = bytes;
    return &entry;
  }

  std::mutex mutex_;
  std::list<Entry> entries_;
  size_t total_ = 0;
};

std::span<std::byte> open_shared(const wire::SharedPlace& place) {
  const std::string path = path_of_descriptor(place.process(), place.descriptor());
  auto is_for_inputs = [](const std::string& link) {
    std::error_code missing;
    return std::filesystem::read_symlink(link, missing) == concat("/memfd:", kSharedName, " (deleted)");
  };
  // Once before, as opening a device can do things, and once after, as the number may have been given to another file.
  const Descriptor file(is_for_inputs(path) ? open(path.c_str(), O_RDWR | O_CLOEXEC) : -1);
  require(file.valid() && is_for_inputs(path_of_descriptor(getpid(), file.get())), path, " holds no script's inputs");
  const std::span<std::byte> bytes = map_shared(file, lseek(file.get(), 0, SEEK_END));
  require(!bytes.empty(), "the worker cannot map the script's inputs: ", std::strerror(errno));
  return bytes;
}

}  // namespace

std::optional<Blob> allocate_shared(size_t size) {
  return size < kLeastShared ? std::nullopt : SharedBuffers::get().lend(size);
}

std::optional<wire::SharedPlace> find_shared(std::span<const std::byte> bytes) {
  return bytes.empty() ? std::nullopt : SharedBuffers::get().find(bytes.data());
}

std::byte* SharedInputs::find(const wire::SharedPlace& place, size_t size) {
  std::span<std::byte>& buffer = buffers_[{place.process(), place.descriptor()}];
  if (buffer.empty()) prepare_(buffer = open_shared(place));
  require(place.offset() <= buffer.size() && size <= buffer.size() - place.offset(),
          "an upload lies outside its shared memory");
  return buffer.data() + place.offset();
}

}  // namespace meshwright
