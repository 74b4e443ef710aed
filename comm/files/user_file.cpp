#include "comm/files/user_file.h"

#include <fcntl.h>
#include <openssl/evp.h>
#include <openssl/sha.h>
#include <sys/stat.h>
#include <array>
#include <cstring>
#include <iomanip>

#include "base/error.h"

namespace meshwright {

namespace {

constexpr int64_t kHashedAtOnce = int64_t{256} << 10;  // It stays in the core's cache.

wire::FileIdentityT identity_of(const Descriptor& file, const std::string& path) {
  struct stat facts {};
  if (fstat(file.get(), &facts) != 0) fail("cannot read ", path, ": ", std::strerror(errno));
  auto nanoseconds = [](const timespec& time) { return time.tv_sec * 1'000'000'000 + time.tv_nsec; };
  wire::FileIdentityT identity;
  identity.path = path;
  identity.bytes = facts.st_size;
  identity.inode = facts.st_ino;
  identity.modified = nanoseconds(facts.st_mtim);
  identity.changed = nanoseconds(facts.st_ctim);
  return identity;
}

}  // namespace

UserFile::UserFile(const std::filesystem::path& path) : descriptor_(open(path.c_str(), O_RDONLY | O_CLOEXEC)) {
  if (!descriptor_.valid()) fail("cannot open ", path.string(), ": ", std::strerror(errno));
  identity_ = identity_of(descriptor_, std::filesystem::absolute(path));
}

// A copy can be given the same time of modification, but not the same time of its inode's last change.
UserFile::UserFile(Descriptor opened, const wire::FileIdentityT& expected)
    : descriptor_(std::move(opened)), identity_(identity_of(descriptor_, expected.path)) {
  auto fields = [](const wire::FileIdentityT& each) {
    return std::tie(each.bytes, each.inode, each.modified, each.changed);
  };
  require(fields(identity_) == fields(expected), expected.path, " is another file here");
}

bool UserFile::has_changed() const {
  try {
    const wire::FileIdentityT now = identity_of(descriptor_, identity_.path);
    return now.bytes != identity_.bytes || now.modified != identity_.modified;
  } catch (const Error&) {  // NFS forgets a file that another machine has removed.
    return true;
  }
}

void UserFile::require_unchanged() const { require(!has_changed(), identity_.path, kChangedWhileLoading); }

std::string sha256_of(const Descriptor& file, const std::function<void(int64_t, int64_t)>& on_part) {
  const std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)> context(EVP_MD_CTX_new(), EVP_MD_CTX_free);
  require(EVP_DigestInit_ex(context.get(), EVP_sha256(), nullptr) == 1, "OpenSSL has no SHA-256");
  const Blob buffer = Blob::allocate(kHashedAtOnce);
  const int64_t size = identity_of(file, "a shard").bytes;
  for (int64_t offset = 0; offset < size; offset += kHashedAtOnce) {
    const std::span<std::byte> part = buffer.bytes.first(std::min(kHashedAtOnce, size - offset));
    on_part(offset, std::ssize(part));
    file.read_at(offset, part);
    EVP_DigestUpdate(context.get(), part.data(), part.size());
  }
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest{};
  EVP_DigestFinal_ex(context.get(), digest.data(), nullptr);
  std::ostringstream text;
  for (const int byte : digest) text << std::hex << std::setw(2) << std::setfill('0') << byte;
  return text.str();
}

}  // namespace meshwright
