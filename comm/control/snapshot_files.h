#pragma once

#include <filesystem>

#include "base/descriptor.h"

// A job's folder on a node has one file for each rank that wrote to a snapshot. The names are made of numbers, so no
// message can name a place outside it. A file is bare bytes: the script knows where each piece lies.
namespace meshwright {

enum class Access : uint8_t { kRead, kWrite };

// Throws with the path.
Descriptor open_snapshot(const std::filesystem::path& folder, int64_t snapshot, int file, Access access);
void remove_snapshots_before(const std::filesystem::path& folder, int64_t snapshot);

// For what is too large for memory: $TMPDIR, or else /var/tmp, which unlike /tmp is seldom held in memory.
std::filesystem::path scratch_folder();

}  // namespace meshwright
