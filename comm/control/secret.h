#pragma once

#include <array>
#include <filesystem>
#include <string>
#include <vector>

namespace meshwright {

// A pre-shared TLS key.
struct Secret {
  std::array<unsigned char, 32> key{};
  std::string job;  // If it opens only that one.

  // The SHA-256 of the text, without the white space around it.
  static Secret of(std::string text, const std::string& source);
  static Secret read(const std::filesystem::path& file);
  static Secret random(std::string job = {});
  static Secret from_bytes(const std::vector<uint8_t>& bytes, std::string job = {});
  std::vector<uint8_t> bytes() const { return {key.begin(), key.end()}; }
};

// $XDG_CONFIG_HOME/meshwright/secret, which is made, readable by its owner alone, if it is missing.
std::filesystem::path default_secret_file();

std::string random_hex(size_t bytes);

}  // namespace meshwright
