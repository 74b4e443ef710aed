#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <list>
#include <mutex>
#include <optional>
#include <thread>

#include "comm/transports/nccl/nccl_library.h"

namespace meshwright {

// Owns a rank's NCCL communicators, and watches them. On the first failure of any it aborts all, which ends the kernels
// that wait for a lost peer.
//
// NCCL allows an abort only of a communicator that does not block, and only while no other call is being made. So all
// are of that kind, and every call passes through here. One thread may use it, except where noted.
class Communicators {
 public:
  using Calls = std::function<void(const NcclLibrary&)>;

  Communicators();
  Communicators(const Communicators&) = delete;
  Communicators& operator=(const Communicators&) = delete;
  ~Communicators();

  int version() const { return nccl_.version; }
  ncclUniqueId make_id() const;
  // All `ranks` members call it together.
  ncclComm_t join(const ncclUniqueId& id, int ranks, int place, std::optional<int> most_blocks);
  // Makes the calls as one group. Returns once they are on their stream.
  void issue(ncclComm_t communicator, const Calls& calls);
  // For each of those calls.
  void expect(ncclResult_t result) const;
  // Throws once one has failed. Any thread may call it.
  void check() const;

 private:
  void await(ncclComm_t communicator);
  void watch(const std::stop_token& stop);
  // With the mutex held.
  ncclResult_t state_of(ncclComm_t communicator) const;
  void abort_all(const std::string& reason);

  const NcclLibrary nccl_;
  std::mutex mutex_;
  std::list<ncclComm_t> all_;
  std::string failure_;  // Written once, before `failed_`.
  std::atomic<bool> failed_ = false;
  std::jthread watchdog_;
};

}  // namespace meshwright
