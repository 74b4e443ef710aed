#include "comm/transports/verbs/memlock.h"

#include <sys/resource.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <fstream>

#include "base/error.h"

namespace meshwright::verbs {

void raise_memlock_limit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_MEMLOCK, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_MEMLOCK, &limit);
}

size_t pinned_bytes() {
  std::ifstream status("/proc/self/status");
  size_t kibibytes = 0;
  for (std::string word; status >> word;) {
    if (word == "VmPin:") status >> kibibytes;
  }
  return kibibytes << 10;
}

void fail_to_pin(int code, size_t bytes, const char* what) {
  rlimit limit{RLIM_INFINITY, RLIM_INFINITY};
  getrlimit(RLIMIT_MEMLOCK, &limit);
  const size_t needed = pinned_bytes() + bytes;
  // Whole pages are pinned, so each end of a range may take up to one more.
  const size_t rounding = 2 * static_cast<size_t>(sysconf(_SC_PAGESIZE));
  // The kernel answers EPERM where the limit is 0.
  if ((code == ENOMEM || code == EPERM) && needed + rounding > limit.rlim_cur) {
    fail("its memlock limit of ", limit.rlim_cur >> 10, " KiB is too low for RDMA, which needs at least ",
         (needed + 1023) >> 10, " KiB to ", what,
         ". Raise it where meshwrightd starts (ulimit -l unlimited, memlock in /etc/security/limits.conf, "
         "LimitMEMLOCK=infinity for systemd, --ulimit memlock=-1 for Docker), or set cluster.transport to mpi.");
  }
  fail("RDMA could not ", what, " (", bytes >> 10, " KiB): ", std::strerror(code));
}

}  // namespace meshwright::verbs
