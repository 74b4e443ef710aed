// Each lane is a stream, and has a communicator for each group of ranks that it serves, such as a mesh axis. NCCL runs
// one communicator's work in the order in which it was issued, so lanes that shared one would wait for each other.
#include "comm/collectives/nccl_queues.h"

#include <algorithm>
#include <cstring>
#include <deque>
#include <map>

#include "comm/collectives/communicators.h"
#include "ir/error.h"

namespace meshwright {
namespace {

// The two ends of a pipeline begin their lanes in different orders, which is safe only while all their kernels fit on
// the GPU at once. A receive that has begun early also keeps its multiprocessors from the compute stream.
constexpr int kBlocksPerSendLane = 4;

ncclDataType_t nccl_type(DType dtype) {
  if (dtype == DType::kFloat16) return ncclFloat16;
  if (dtype == DType::kBFloat16) return ncclBfloat16;
  return dtype == DType::kFloat64 ? ncclFloat64 : ncclFloat32;
}

class NcclQueues final : public Queues {
 public:
  NcclQueues(Streams& streams, Rendezvous& rendezvous)
      : streams_(streams), rendezvous_(rendezvous), tokens_(streams.allocate(rendezvous.ranks() + 1)) {
    const int version = communicators_.version();
    const auto own = std::as_bytes(std::span(&version, 1));
    const std::vector<Rendezvous::Note> notes = rendezvous.share({own.begin(), own.end()});
    int first = 0;
    std::memcpy(&first, notes.at(0).data(), sizeof first);
    require(version == first, "its PyTorch has loaded NCCL ", version, ", but that of rank 0 has loaded ", first);
  }

  Route::Style style() const override { return Route::Style::kCollectives; }
  void connect(std::span<const std::shared_ptr<const Route>> routes) override;
  Receipt submit(Transfer transfer, bool in_background) override;

  void wait(Receipt receipt) override {
    Lane& lane = lanes_.at(receipt.first);
    const int64_t ending = receipt.second - lane.submitted + std::ssize(lane.running);
    if (ending <= 0) return;
    streams_.compute().await(lane.running.at(ending - 1).end);
    lane.running.erase(lane.running.begin(), lane.running.begin() + ending);
  }

  void drain() override {
    for (const auto& [id, lane] : lanes_) wait({id, lane.submitted});
  }

  Mover& mover() override { return streams_.compute(); }
  Mark mark() override { return streams_.compute().mark(); }
  void check() const override { communicators_.check(); }

 private:
  struct Running {
    Mark end;
    std::shared_ptr<void> owner;
  };
  struct Lane {
    std::unique_ptr<Stream> stream;
    int64_t submitted = 0;
    std::deque<Running> running;  // Those that the compute stream has not waited for.
  };
  using Key = std::pair<int, std::vector<int>>;  // A lane and a group.
  using Peers = std::pair<std::set<int>, std::set<int>>;
  struct Circle {
    ncclComm_t communicator = nullptr;
    Peers greeted;
  };
  // What the first rank of a group tells the others.
  struct Invitation {
    int lane;
    size_t group_digest;
    ncclUniqueId id;
  };

  static size_t digest_of(const Key& key) { return std::hash<std::string>()(join(key.second)); }
  static int place_in(const Key& key, int rank) {
    return static_cast<int>(std::ranges::lower_bound(key.second, rank) - key.second.begin());
  }

  Lane& lane_of(int id) {
    Lane& lane = lanes_[id];
    if (!lane.stream) lane.stream = streams_.open();
    return lane;
  }

  void open_circles(const std::map<Key, Peers>& wanted);
  void greet(const Key& key, const Peers& peers);
  void carry(const Key& key, const Route::Batch& batch, const Route::Memory& memory);

  Streams& streams_;
  Rendezvous& rendezvous_;
  std::shared_ptr<std::byte> tokens_;  // One to receive from each rank, and one to send.
  std::map<int, Lane> lanes_;
  std::map<Key, Circle> circles_;
  Communicators communicators_;  // Last, so that its kernels have ended before their streams do.
};

// Every rank takes the keys in the same order, so none waits for one that is waiting in another group.
void NcclQueues::connect(std::span<const std::shared_ptr<const Route>> routes) {
  std::map<Key, Peers> wanted;
  for (const auto& route : routes) {
    if (route->group().empty()) continue;
    Peers peers = route->peers();
    Peers& all = wanted[{route->lane(), route->group()}];
    all.first.merge(peers.first);
    all.second.merge(peers.second);
  }
  open_circles(wanted);
  for (const auto& [key, peers] : wanted) greet(key, peers);
}

void NcclQueues::open_circles(const std::map<Key, Peers>& wanted) {
  Rendezvous::Note own;
  for (const auto& [key, peers] : wanted) {
    if (circles_.contains(key) || key.second[0] != rendezvous_.rank()) continue;
    const Invitation invitation{key.first, digest_of(key), communicators_.make_id()};
    std::ranges::copy(std::as_bytes(std::span(&invitation, 1)), std::back_inserter(own));
  }
  const auto notes = rendezvous_.ranks() == 1 ? std::vector<Rendezvous::Note>{own} : rendezvous_.share(own);
  for (const auto& entry : wanted) {
    const Key& key = entry.first;
    if (circles_.contains(key)) continue;
    const Rendezvous::Note& note = notes.at(key.second[0]);
    std::vector<Invitation> invitations(note.size() / sizeof(Invitation));
    std::ranges::copy(note, reinterpret_cast<std::byte*>(invitations.data()));
    const auto found = std::ranges::find_if(invitations, [&](const Invitation& each) {
      return each.lane == key.first && each.group_digest == digest_of(key);
    });
    require(found != invitations.end(), "rank ", key.second[0], " knows of no exchange among ranks ", join(key.second));
    const auto blocks = key.first >= Boxing::kFirstSendLane ? std::optional(kBlocksPerSendLane) : std::nullopt;
    circles_[key].communicator =
        communicators_.join(found->id, static_cast<int>(key.second.size()), place_in(key, rendezvous_.rank()), blocks);
  }
}

// NCCL connects two ranks at their first message, and holds up the caller until the other has come too. In a pipeline
// that one may be waiting for something that the caller has yet to send.
void NcclQueues::greet(const Key& key, const Peers& peers) {
  Peers& greeted = circles_.at(key).greeted;
  Route::Batch batch;
  for (const int peer : peers.first) {
    if (greeted.first.insert(peer).second) batch.sends.push_back({peer, {tokens_.get() + rendezvous_.ranks(), 1}});
  }
  for (const int peer : peers.second) {
    if (greeted.second.insert(peer).second) batch.receives.push_back({peer, {tokens_.get() + peer, 1}});
  }
  if (batch.empty()) return;
  carry(key, batch, {});
  const Mark end = lane_of(key.first).stream->mark();
  for (; !end->has_passed(); std::this_thread::sleep_for(std::chrono::microseconds(100))) check();
}

Queues::Receipt NcclQueues::submit(Transfer transfer, bool) {
  const Route& route = *transfer.route;
  Lane& lane = lane_of(route.lane());
  Stream& stream = *lane.stream;
  stream.await(streams_.compute().mark());
  for (int phase = 0; phase < Route::kPhases; ++phase) {
    const Route::Batch batch = route.begin(phase, transfer.memory, stream);
    if (!batch.empty()) carry({route.lane(), route.group()}, batch, transfer.memory);
    route.end(phase, transfer.memory, stream);
  }
  lane.running.push_back({stream.mark(), std::move(transfer.owner)});
  return {route.lane(), ++lane.submitted};
}

// The collectives are a group of their own, as a rank with an empty share has no messages to group with them.
void NcclQueues::carry(const Key& key, const Route::Batch& batch, const Route::Memory& memory) {
  ncclComm_t communicator = circles_.at(key).communicator;
  const auto stream = static_cast<cudaStream_t>(lane_of(key.first).stream->handle());
  auto collect = [&](const NcclLibrary& nccl) {
    for (const auto& [kind, dtype, elements, conversion] : batch.collectives) {
      const std::byte* source = memory.sources[conversion];
      std::byte* result = memory.results[conversion];
      if (kind == BoxingKind::kAllGather) {
        communicators_.expect(
            nccl.all_gather(source, result, elements * item_size(dtype), ncclUint8, communicator, stream));
      } else {
        const auto sum = kind == BoxingKind::kAllReduce ? nccl.all_reduce : nccl.reduce_scatter;
        communicators_.expect(sum(source, result, elements, nccl_type(dtype), ncclSum, communicator, stream));
      }
    }
  };
  auto exchange = [&](const NcclLibrary& nccl) {
    for (const auto& [peer, bytes] : batch.sends) {
      communicators_.expect(
          nccl.send(bytes.data(), bytes.size(), ncclUint8, place_in(key, peer), communicator, stream));
    }
    for (const auto& [peer, bytes] : batch.receives) {
      communicators_.expect(
          nccl.receive(bytes.data(), bytes.size(), ncclUint8, place_in(key, peer), communicator, stream));
    }
  };
  if (!batch.collectives.empty()) communicators_.issue(communicator, collect);
  if (!batch.sends.empty() || !batch.receives.empty()) communicators_.issue(communicator, exchange);
}

}  // namespace

std::unique_ptr<Queues> open_nccl_queues(Streams& streams, Rendezvous& rendezvous) {
  return std::make_unique<NcclQueues>(streams, rendezvous);
}

}  // namespace meshwright
