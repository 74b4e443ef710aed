#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "base/descriptor.h"

namespace meshwright {

// The folders under which a job may read and write its user's files.
class DataRoots {
 public:
  // Each has no link in it.
  explicit DataRoots(const std::vector<std::string>& folders) : folders_(folders.begin(), folders.end()) {}

  // Both throw unless the path ends under a root, wherever its links and `..` lead.
  Descriptor open_file(const std::filesystem::path& path) const;
  Descriptor open_folder(const std::filesystem::path& path) const;

 private:
  Descriptor locate(const std::filesystem::path& path) const;

  std::vector<std::filesystem::path> folders_;
};

}  // namespace meshwright
