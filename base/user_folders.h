#pragma once

#include <cstdlib>
#include <filesystem>

namespace meshwright {

// For what can be made again. Empty if the user has no home.
inline std::filesystem::path cache_folder() {
  const char* cache = std::getenv("XDG_CACHE_HOME");
  if (cache != nullptr && *cache == '/') return std::filesystem::path(cache) / "meshwright";
  const char* home = std::getenv("HOME");
  return home == nullptr ? std::filesystem::path() : std::filesystem::path(home) / ".cache" / "meshwright";
}

}  // namespace meshwright
