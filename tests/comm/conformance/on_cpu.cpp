// conformance RANKS (mpi | rdma | huge)
//
// `huge` passes one message of more than 2 GiB over MPI.
#include <iostream>
#include <numeric>

#include "comm/collectives/polled_queues.h"
#include "comm/transports/mpi/pmix_server.h"
#include "comm/transports/table.h"
#include "kernels/common/pool.h"
#include "tests/comm/conformance/processes.h"
#include "tests/comm/conformance/suite.h"

namespace meshwright {
namespace {

// The larger cases outgrow the arena, so messages lie both inside and outside it.
class CpuMember final : public Member {
 public:
  explicit CpuMember(std::unique_ptr<Transport> transport) : transport_(std::move(transport)), queues_(*transport_) {
    pool_.release(pool_.allocate(size_t{4} << 20));
    queues_.set_arena(pool_.reserved());
  }

  Queues& queues() override { return queues_; }
  std::shared_ptr<std::byte> upload(const Bytes& bytes) override {
    auto* start = static_cast<std::byte*>(pool_.allocate(bytes.size()));
    std::ranges::copy(bytes, start);
    return {start, [this](std::byte* block) { pool_.release(block); }};
  }
  Bytes download(const std::byte* start, size_t size) override { return {start, start + size}; }

 private:
  Pool pool_{reserve_host_memory(size_t{1} << 30)};
  std::unique_ptr<Transport> transport_;
  PolledQueues queues_;
};

void pass_huge_message(Queues& queues, int rank) {
  std::vector<int64_t> numbers((size_t{1} << 28) + 1001);
  if (rank == 0) std::iota(numbers.begin(), numbers.end(), 1);
  const TensorType type{DType::kInt64, {std::ssize(numbers)}};
  const std::vector<Buffer> ends = {{type, Layout(1), {{1}, 0}}, {type, Layout(1), {{1}, 1}}};
  auto* bytes = reinterpret_cast<std::byte*>(numbers.data());
  const auto route = std::make_shared<const Route>(ends, Boxing{BoxingKind::kSend, 0, {{0, 1}}}, Seat{rank});
  queues.wait(queues.submit({route, {{bytes}, {bytes}}}, false));
  for (int64_t index = 0; index < std::ssize(numbers); ++index)
    require(numbers[index] == index + 1, "wrong at ", index);
  if (rank == 1) std::cout << "passed: " << type.bytes() << " bytes" << std::endl;
}

}  // namespace
}  // namespace meshwright

int main(int count, char** words) {
  using namespace meshwright;
  const bool on_verbs = std::string_view(words[count - 1]) == "rdma";
  auto body = [&](Rendezvous& rendezvous, const std::string& word) {
    CpuMember member(join_transport(find_transport(on_verbs ? "rdma" : "mpi").module, rendezvous,
                                    rendezvous.rank() % 2 == 0 ? "wide" : "narrow"));
    if (word != "huge") return run_conformance(member, rendezvous, std::cout);
    pass_huge_message(member.queues(), rendezvous.rank());
    rendezvous.share({});
  };
  std::optional<PmixServer> server;
  std::optional<PmixWorld> world;
  return run_in_processes(count, words, body, [&](int rank, int ranks, Environment& environment) {
    if (on_verbs) return;
    if (rank == 0) {
      server.emplace([](const std::string&, const Bytes& part, const PmixServer::Release& all) { all(part); });
      world.emplace(server.value(), "conformance", PmixWorld::Shape{.ranks_per_node = ranks, .loopback = true});
    }
    world.value().admit(rank, environment);
  });
}
