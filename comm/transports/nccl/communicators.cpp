#include "comm/transports/nccl/communicators.h"

#include "base/error.h"

#include "comm/collectives/link_error.h"

namespace meshwright {
namespace {

constexpr std::chrono::milliseconds kBetweenRounds{50};
// A group is on its stream at once, unless it first has to connect to its peers.
constexpr std::chrono::milliseconds kEagerWait{2};
constexpr std::chrono::microseconds kShortNap{200};
constexpr std::chrono::seconds kLongestConnect{600};

bool is_sound(ncclResult_t result) { return result == ncclSuccess || result == ncclInProgress; }

}  // namespace

Communicators::Communicators() : watchdog_([this](const std::stop_token& stop) { watch(stop); }) {}

// Destroying one would wait for its peers.
Communicators::~Communicators() {
  watchdog_ = {};
  abort_all("its communicators are closed");
}

void Communicators::expect(ncclResult_t result) const {
  if (!is_sound(result)) fail_link("NCCL failed: ", nccl_.error_string(result), ". ", nccl_.last_error(nullptr));
}

void Communicators::check() const {
  if (failed_) fail_link(failure_);
}

ncclUniqueId Communicators::make_id() const {
  ncclUniqueId id{};
  expect(nccl_.unique_id(&id));
  return id;
}

ncclComm_t Communicators::join(const ncclUniqueId& id, int ranks, int place, std::optional<int> most_blocks) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  if (most_blocks) config.maxCTAs = *most_blocks;
  std::unique_lock lock(mutex_);
  check();
  ncclComm_t communicator = nullptr;
  const ncclResult_t result = nccl_.init(&communicator, ranks, id, place, &config);
  if (communicator != nullptr) all_.push_back(communicator);
  expect(result);
  lock.unlock();
  await(communicator);
  return communicator;
}

void Communicators::issue(ncclComm_t communicator, const Calls& calls) {
  std::unique_lock lock(mutex_);
  check();
  try {
    expect(nccl_.group_start());
    try {
      calls(nccl_);
    } catch (...) {
      nccl_.group_end();
      throw;
    }
    expect(nccl_.group_end());
  } catch (const std::exception& error) {
    abort_all(error.what());
    throw;
  }
  lock.unlock();
  await(communicator);
}

void Communicators::await(ncclComm_t communicator) {
  for (const auto start = std::chrono::steady_clock::now();;) {
    const auto waited = std::chrono::steady_clock::now() - start;
    try {
      const std::lock_guard lock(mutex_);
      check();
      if (state_of(communicator) == ncclSuccess) return;
      if (waited >= kLongestConnect)
        fail_link("NCCL did not reach its peers within ", kLongestConnect.count(),
                  " s. Check cluster.interface, and set NCCL_DEBUG=INFO in the job's env.");
    } catch (const std::exception& error) {
      const std::lock_guard lock(mutex_);
      abort_all(error.what());
      throw;
    }
    waited < kEagerWait ? std::this_thread::yield() : std::this_thread::sleep_for(kShortNap);
  }
}

ncclResult_t Communicators::state_of(ncclComm_t communicator) const {
  ncclResult_t state = ncclSuccess;
  expect(nccl_.async_error(communicator, &state));
  expect(state);
  return state;
}

void Communicators::watch(const std::stop_token& stop) {
  std::condition_variable_any never;
  std::unique_lock lock(mutex_);
  while (!never.wait_for(lock, stop, kBetweenRounds, [&] { return stop.stop_requested(); })) {
    try {
      for (ncclComm_t communicator : all_) state_of(communicator);
    } catch (const std::exception& error) {
      abort_all(error.what());
    }
  }
}

// In one group, as an abort waits for the device, on which the others' kernels would still be waiting for their peers.
void Communicators::abort_all(const std::string& reason) {
  if (failed_) return;
  failure_ = reason;
  failed_ = true;
  nccl_.group_start();
  for (ncclComm_t communicator : std::exchange(all_, {})) nccl_.abort(communicator);
  nccl_.group_end();
}

}  // namespace meshwright
