#include "comm/control/secret.h"

#include <fcntl.h>
#include <openssl/evp.h>
#include <openssl/rand.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <fstream>
#include <iomanip>
#include <vector>

#include "base/descriptor.h"
#include "base/error.h"

namespace meshwright {
namespace {

namespace fs = std::filesystem;

// A recorded handshake lets anyone guess at a short key offline.
constexpr size_t kMinimumLength = 16;

// Linking a finished file into place lets two first uses race safely.
void create_secret(const fs::path& file) {
  std::error_code ignored;
  fs::create_directories(file.parent_path(), ignored);
  const fs::path draft = concat(file.string(), '.', random_hex(4));
  const Descriptor descriptor(open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, S_IRUSR | S_IWUSR));
  require(descriptor.valid(), "cannot create the secret file ", file.string(), ": ", std::strerror(errno),
          ". Name another with --secret-file.");
  descriptor.write_all(std::as_bytes(std::span<const char>(random_hex(32) + "\n")));
  std::error_code unlinkable;
  fs::create_hard_link(draft, file, unlinkable);
  if (unlinkable && !fs::exists(file)) fs::rename(draft, file);
  fs::remove(draft, ignored);
}

}  // namespace

Secret Secret::read(const fs::path& file) {
  std::ifstream stream(file, std::ios::binary);
  require(stream.good() && !fs::is_directory(file), "cannot read the secret file ", file.string());
  return of(std::string(std::istreambuf_iterator<char>(stream), {}), file.string());
}

Secret Secret::random(std::string job) { return {of(random_hex(32), "memory").key, std::move(job)}; }

Secret Secret::from_bytes(const std::vector<uint8_t>& bytes, std::string job) {
  Secret secret{{}, std::move(job)};
  require(bytes.size() == secret.key.size(), "a key has the wrong length");
  std::ranges::copy(bytes, secret.key.begin());
  return secret;
}

Secret Secret::of(std::string text, const std::string& source) {
  if (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);
  text.erase(text.find_last_not_of(" \t\r\n") + 1).erase(0, text.find_first_not_of(" \t\r\n"));
  require(text.size() >= kMinimumLength, "the secret in ", source, " has ", text.size(),
          " characters, but needs at least ", kMinimumLength, ". `openssl rand -hex 32` makes a good one.");
  Secret secret;
  require(EVP_Digest(text.data(), text.size(), secret.key.data(), nullptr, EVP_sha256(), nullptr) == 1,
          "OpenSSL cannot hash the secret");
  return secret;
}

fs::path default_secret_file() {
  const char* config = std::getenv("XDG_CONFIG_HOME");
  const char* home = std::getenv("HOME");
  const bool has_config = config != nullptr && *config != '\0';
  require(has_config || home != nullptr, "HOME is not set, so name a secret with --secret-file");
  fs::path file = (has_config ? fs::path(config) : fs::path(home) / ".config") / "meshwright" / "secret";
  if (!fs::exists(file)) create_secret(file);
  return file;
}

std::string random_hex(size_t bytes) {
  std::vector<unsigned char> random(bytes);
  require(RAND_bytes(random.data(), static_cast<int>(bytes)) == 1, "OpenSSL has no random numbers to give");
  std::string text;
  for (const int byte : random) text += concat(std::hex, std::setw(2), std::setfill('0'), byte);
  return text;
}

}  // namespace meshwright
