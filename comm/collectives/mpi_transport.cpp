#include <mpi.h>

#include <array>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "comm/collectives/transport.h"
#include "ir/error.h"

namespace meshwright {
namespace {

// MPI counts in int.
constexpr size_t kLargestMessage = size_t{1} << 30;
// MPI makes progress only inside its calls, so a wait must poll. While the rank computes, polling would take the core
// from it, even with yields, so it comes in rare bursts. Once the rank waits it is constant, until it is clear that the
// peer is far behind.
constexpr int kPollsPerBurst = 4;
constexpr std::chrono::milliseconds kBetweenBursts{2};
constexpr std::chrono::milliseconds kEagerPolling{200};
constexpr std::chrono::microseconds kNap{50};

void check(int code, const char* what) {
  if (code == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(code, text.data(), &length);
  fail("MPI could not ", what, ": ", text.data());
}

// There is no MPI_Finalize: it waits for all ranks, and a job ends by its daemons stopping the workers.
class MpiTransport final : public Transport {
 public:
  explicit MpiTransport(int ranks) {
    int level = 0;
    check(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &level), "start");
    require(level >= MPI_THREAD_SERIALIZED, "this MPI library does not support threads");
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank_);
    int size = 0;
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    require(size == ranks, "MPI formed a world of ", size, " ranks instead of ", ranks,
            ". Meshwright needs OpenMPI built with the same PMIx as its daemon.");
    // MPI connects on first use. Passing a byte round shows a blocked network now, while the launcher limits the wait.
    std::array<std::byte, 2> tokens{};
    exchange({{(rank_ + 1) % size, std::span(tokens).first(1)}},
             {{(rank_ + size - 1) % size, std::span(tokens).last(1)}});
  }

  int rank() const override { return rank_; }

  void exchange(const std::vector<Send>& sends, const std::vector<Receive>& receives) override {
    requests_.clear();
    for (const Receive& receive : receives) post(MPI_Irecv, receive.peer, receive.bytes);
    for (const Send& send : sends) post(MPI_Isend, send.peer, send.bytes);
    const auto start = std::chrono::steady_clock::now();
    while (!poll()) {
      std::unique_lock lock(mutex_);
      if (!urgent_) {
        became_urgent_.wait_for(lock, kBetweenBursts);
        continue;
      }
      lock.unlock();
      if (std::chrono::steady_clock::now() - start < kEagerPolling) {
        std::this_thread::yield();
      } else {
        std::this_thread::sleep_for(kNap);
      }
    }
  }

  void set_urgent(bool urgent) override {
    const std::lock_guard lock(mutex_);
    urgent_ = urgent;
    if (urgent) became_urgent_.notify_one();
  }

 private:
  bool poll() {
    int done = 0;
    for (int turn = 0; turn < kPollsPerBurst && done == 0; ++turn) {
      check(MPI_Testall(static_cast<int>(requests_.size()), requests_.data(), &done, MPI_STATUSES_IGNORE), "exchange");
    }
    return done != 0;
  }

  template <class Begin, class Byte>
  void post(Begin begin, int peer, std::span<Byte> bytes) {
    for (size_t at = 0; at < bytes.size(); at += kLargestMessage) {
      const auto count = static_cast<int>(std::min(kLargestMessage, bytes.size() - at));
      check(begin(&bytes[at], count, MPI_BYTE, peer, 0, MPI_COMM_WORLD, &requests_.emplace_back()), "post a message");
    }
  }

  int rank_ = 0;
  std::vector<MPI_Request> requests_;
  std::mutex mutex_;
  std::condition_variable became_urgent_;
  bool urgent_ = true;
};

}  // namespace

std::unique_ptr<Transport> join_mpi(int ranks) { return std::make_unique<MpiTransport>(ranks); }

}  // namespace meshwright
