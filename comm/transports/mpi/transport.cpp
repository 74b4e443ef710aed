#include <mpi.h>

#include <array>
#include <cstdlib>
#include <set>
#include <thread>

#include "base/error.h"
#include "comm/collectives/transport.h"
#include "comm/transports/mpi/neighbours.h"

#include "comm/collectives/link_error.h"

namespace meshwright {
namespace {

// Above its eager limit, a TCP message waits for the receiver's leave, which queues behind whatever that receiver is
// sending. Two ranks would then take turns on a link that can carry both. So messages are cut to fit the limit.
constexpr size_t kLargestMessage = size_t{256} << 10;
constexpr size_t kHeaderRoom = 1024;
// One call takes at most one message from each socket.
constexpr int kTestsPerPoll = 8;
// MPI waits for a dead peer for ever. What one had sent before it died has this long to arrive.
constexpr std::chrono::milliseconds kBetweenRollCalls{500};

void check(int code, const char* what) {
  if (code == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(code, text.data(), &length);
  fail_link("MPI could not ", what, ": ", text.data());
}

class MpiExchange final : public Exchange {
 public:
  MpiExchange(const Neighbours& neighbours, int tag, const std::vector<Send>& sends,
              const std::vector<Receive>& receives)
      : neighbours_(neighbours) {
    for (const Receive& receive : receives) post(MPI_Irecv, receive.peer, tag, receive.bytes);
    for (const Send& send : sends) post(MPI_Isend, send.peer, tag, send.bytes);
  }

  bool poll() override {
    int done = 0;
    for (int test = 0; test < kTestsPerPoll && done == 0; ++test) {
      check(MPI_Testall(static_cast<int>(requests_.size()), requests_.data(), &done, MPI_STATUSES_IGNORE), "exchange");
    }
    if (done == 0 && std::chrono::steady_clock::now() > next_roll_call_) call_roll();
    return done != 0;
  }

 private:
  void call_roll() {
    std::set<int> awaited;
    for (size_t index = 0; index < requests_.size(); ++index) {
      int done = 0;
      if (awaited.contains(peers_[index])) continue;
      check(MPI_Request_get_status(requests_[index], &done, MPI_STATUS_IGNORE), "exchange");
      if (done == 0) awaited.insert(peers_[index]);
    }
    for (const int peer : awaited) {
      if (neighbours_.has_ended(peer) && !ended_.insert(peer).second)
        fail_link("rank ", peer, " is lost: its process has ended");
    }
    next_roll_call_ = std::chrono::steady_clock::now() + kBetweenRollCalls;
  }

  template <class Begin, class Byte>
  void post(Begin begin, int peer, int tag, std::span<Byte> bytes) {
    for (size_t at = 0; at < bytes.size(); at += kLargestMessage) {
      const auto count = static_cast<int>(std::min(kLargestMessage, bytes.size() - at));
      check(begin(&bytes[at], count, MPI_BYTE, peer, tag, MPI_COMM_WORLD, &requests_.emplace_back()), "post a message");
      peers_.push_back(peer);
    }
  }

  const Neighbours& neighbours_;
  std::vector<MPI_Request> requests_;
  std::vector<int> peers_;  // By request.
  std::set<int> ended_;
  std::chrono::steady_clock::time_point next_roll_call_ = std::chrono::steady_clock::now() + kBetweenRollCalls;
};

// There is no MPI_Finalize: it waits for all ranks, and a job ends by its daemons stopping the workers.
class MpiTransport final : public Transport {
 public:
  explicit MpiTransport(Rendezvous& rendezvous) : neighbours_(rendezvous) {
    const int ranks = rendezvous.ranks();
    for (const char* limit : {"OMPI_MCA_btl_tcp_eager_limit", "OMPI_MCA_btl_tcp_max_send_size"}) {
      setenv(limit, std::to_string(kLargestMessage + kHeaderRoom).c_str(), /*replace=*/0);
    }
    int level = 0;
    check(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &level), "start");
    require(level >= MPI_THREAD_SERIALIZED, "this MPI library does not support threads");
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank_);
    int size = 0;
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    require(size == ranks, "MPI formed a world of ", size, " ranks instead of ", ranks,
            ". Meshwright needs an OpenMPI that is built with PMIx 3 or newer.");
    // MPI connects on first use. Passing a byte round shows a blocked network now, while the launcher limits the wait.
    std::array<std::byte, 2> tokens{};
    MpiExchange ring(neighbours_, 0, {{(rank_ + 1) % size, std::span(tokens).first(1)}},
                     {{(rank_ + size - 1) % size, std::span(tokens).last(1)}});
    while (!ring.poll()) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }

  int rank() const override { return rank_; }

  std::unique_ptr<Exchange> begin(int lane, const std::vector<Send>& sends,
                                  const std::vector<Receive>& receives) override {
    return std::make_unique<MpiExchange>(neighbours_, lane, sends, receives);
  }

 private:
  Neighbours neighbours_;
  int rank_ = 0;
};

}  // namespace

// Joins the world that the daemons' PMIx servers describe.
Transport* meshwright_join(Rendezvous& rendezvous, const std::string&) { return new MpiTransport(rendezvous); }

}  // namespace meshwright
