#pragma once

#include <array>
#include <filesystem>
#include <string>

namespace meshwright {

// The pre-shared TLS key: the SHA-256 of a secret file's text, without the white space around it.
struct Secret {
  std::array<unsigned char, 32> key{};

  static Secret read(const std::filesystem::path& file);
};

// $XDG_CONFIG_HOME/meshwright/secret, which is made, readable by its owner alone, if it is missing.
std::filesystem::path default_secret_file();

std::string random_hex(size_t bytes);

}  // namespace meshwright
