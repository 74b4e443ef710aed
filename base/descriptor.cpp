#include "base/descriptor.h"

#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cstring>

#include "base/error.h"

namespace meshwright {

Descriptor::~Descriptor() {
  if (valid()) close(number_);
}

std::pair<Descriptor, Descriptor> Descriptor::socket_pair() {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    fail("cannot make a socket pair: ", std::strerror(errno));
  }
  return {Descriptor(ends[0]), Descriptor(ends[1])};
}

void Descriptor::write_all(std::span<const std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t written = write(number_, bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) fail("cannot write: ", std::strerror(errno));
    if (written > 0) bytes = bytes.subspan(written);
  }
}

bool Descriptor::read_all(std::span<std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t got = read(number_, bytes.data(), bytes.size());
    if (got == 0 || (got < 0 && errno != EINTR)) return false;
    if (got > 0) bytes = bytes.subspan(got);
  }
  return true;
}

void Descriptor::write_at(int64_t offset, std::span<const std::byte> bytes) const {
  for (size_t done = 0; done < bytes.size();) {
    const ssize_t written = pwrite(number_, &bytes[done], bytes.size() - done, offset + static_cast<off_t>(done));
    if (written < 0 && errno != EINTR) fail(std::strerror(errno));
    if (written > 0) done += written;
  }
}

void Descriptor::read_at(int64_t offset, std::span<std::byte> bytes) const {
  for (size_t done = 0; done < bytes.size();) {
    const ssize_t got = pread(number_, &bytes[done], bytes.size() - done, offset + static_cast<off_t>(done));
    if (got == 0 || (got < 0 && errno != EINTR)) fail(got == 0 ? "the file is too short" : std::strerror(errno));
    if (got > 0) done += got;
  }
}

}  // namespace meshwright
