#pragma once

#include <filesystem>

#include "base/descriptor.h"

namespace meshwright {

// A private folder that goes with this object. A daemon that is killed leaves its own behind, so making one also
// removes this user's others in the same place whose daemons no longer hold their locks.
class StateFolder {
 public:
  explicit StateFolder(const std::filesystem::path& parent);
  StateFolder(const StateFolder&) = delete;
  StateFolder& operator=(const StateFolder&) = delete;
  ~StateFolder();

  const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
  Descriptor lock_;
};

}  // namespace meshwright
