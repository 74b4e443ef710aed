#include "shim/recorder/device/mapped_files.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <mutex>

#include "shim/recorder/device/host_copy.h"

namespace meshwright {

namespace {

// A smaller tensor is sent sooner than the workers could be asked.
constexpr size_t kFewestFileBytes = size_t{1} << 17;

struct Mapping {
  c10::weak_intrusive_ptr<c10::StorageImpl> storage;
  size_t bytes = 0;
  wire::FileIdentityT identity;
  std::weak_ptr<const UserFile> file;  // It must not keep a removed file on the disk for long.
  bool is_used = false;
};

struct Mappings {
  std::mutex mutex;
  std::map<const std::byte*, Mapping> by_address;
  size_t next_sweep = 0;
};

Mappings& mappings() {
  static auto& all = *new Mappings();
  return all;
}

// Null if the path no longer leads to what was mapped. All the tensors that are taken must be of one version.
std::shared_ptr<const UserFile> open_file_of(Mapping& mapping) {
  std::shared_ptr<const UserFile> file = mapping.file.lock();
  if (file) return file;
  try {
    file = std::make_shared<const UserFile>(mapping.identity.path);
  } catch (const Error&) {
    return nullptr;
  }
  const wire::FileIdentityT& now = file->identity();
  if (now.inode != mapping.identity.inode) return nullptr;
  const bool is_unchanged = now.bytes == mapping.identity.bytes && now.modified == mapping.identity.modified;
  require(is_unchanged || !mapping.is_used, now.path, UserFile::kChangedWhileLoading);
  if (!is_unchanged) return nullptr;
  mapping.file = file;
  mapping.is_used = true;
  return file;
}

}  // namespace

void note_mapping(const c10::Storage& storage, wire::FileIdentityT identity) {
  auto& [mutex, by_address, next_sweep] = mappings();
  const std::lock_guard lock(mutex);
  if (by_address.size() >= next_sweep) {
    std::erase_if(by_address, [](const auto& entry) { return entry.second.storage.expired(); });
    next_sweep = 2 * by_address.size();
  }
  const auto* start = static_cast<const std::byte*>(storage.data());
  by_address.erase(by_address.lower_bound(start), by_address.lower_bound(start + storage.nbytes()));
  by_address.emplace(start, Mapping{storage.getWeakStorageImpl(), storage.nbytes(), std::move(identity)});
}

StoredPtr find_in_file(std::span<const std::byte> bytes, const TensorType& type) {
  if (bytes.size() < kFewestFileBytes) return nullptr;
  auto& [mutex, by_address, next_sweep] = mappings();
  const std::lock_guard lock(mutex);
  const auto after = by_address.upper_bound(bytes.data());
  if (after == by_address.begin()) return nullptr;
  auto& [start, mapping] = *std::prev(after);
  const size_t offset = bytes.data() - start;
  if (mapping.storage.expired() || offset + bytes.size() > mapping.bytes || !mirrors_file(bytes)) return nullptr;
  const std::shared_ptr<const UserFile> file = open_file_of(mapping);
  if (!file) return nullptr;
  struct stat facts {};
  // The superuser may write to any file, but is not expected to ignore its mode.
  const bool is_read_only =
      access(file->identity().path.c_str(), W_OK) != 0 ||
      (fstat(file->descriptor().get(), &facts) == 0 && (facts.st_mode & (S_IWUSR | S_IWGRP | S_IWOTH)) == 0);
  return std::make_shared<Stored>(Stored{.type = type,
                                         .parts = {{whole_region(type.shape), file, static_cast<int64_t>(offset)}},
                                         .is_read_only = is_read_only,
                                         .may_be_overwritten = !is_read_only});
}

}  // namespace meshwright
