#pragma once

#include <filesystem>
#include <string>

#include "base/descriptor.h"

// A job's shelf is its folder on a node. It holds snapshots, loaders' batches, and shards on their way to the script.
// A file is bare bytes: the script knows where each piece lies.
namespace meshwright {

enum class Access : uint8_t { kRead, kWrite };

// Both throw for a name that is not plain, so no message can name a place outside the folder.
std::filesystem::path shelf_path(const std::filesystem::path& folder, const std::string& name);
Descriptor open_on_shelf(const std::filesystem::path& folder, const std::string& name, Access access);
void require_plain_name(const std::string& name);

// A snapshot has a file for each rank that writes.
std::string snapshot_name(int64_t snapshot, int rank);
void remove_snapshots_before(const std::filesystem::path& folder, int64_t snapshot, std::span<const int64_t> except);

// For what is too large for memory: $TMPDIR, or else /var/tmp, which unlike /tmp is seldom held in memory.
std::filesystem::path scratch_folder();

}  // namespace meshwright
