#include "comm/transports/nccl/nccl_queues.h"

#include <array>
#include <deque>
#include <map>
#include <numeric>
#include <set>

#include <algorithm>
#include "base/error.h"
#include "comm/transports/nccl/communicators.h"

// The two lanes of a stage are streams, and all sends between stages share a third. Every rank launches its transfers
// in an order that all share, so it does not matter which streams wait for each other, or whether a launch blocks.
//
// A communicator is dear, so each group of ranks has one for its collectives, whatever the lane. A message connects all
// of a communicator's channels to that peer, so messages have two of their own, with few channels.
namespace meshwright {
namespace {

enum Purpose : int { kCollectives, kWithinStages, kBetweenStages };

// Each block has a channel. A receive that has begun early also keeps its multiprocessors from the compute stream.
constexpr std::array<std::optional<int>, 3> kMostBlocks = {std::nullopt, 8, 4};

ncclDataType_t nccl_type(DType dtype) {
  if (dtype == DType::kFloat16) return ncclFloat16;
  if (dtype == DType::kBFloat16) return ncclBfloat16;
  return dtype == DType::kFloat64 ? ncclFloat64 : ncclFloat32;
}

template <class Item>
std::vector<std::vector<Item>> share_items(Rendezvous& rendezvous, const std::vector<Item>& own) {
  const auto bytes = std::as_bytes(std::span(own));
  std::vector<std::vector<Item>> all;
  for (const Rendezvous::Note& note : rendezvous.share({bytes.begin(), bytes.end()}))
    std::ranges::copy(note, reinterpret_cast<std::byte*>(all.emplace_back(note.size() / sizeof(Item)).data()));
  return all;
}

class NcclQueues final : public Queues {
 public:
  NcclQueues(Streams& streams, Rendezvous& rendezvous)
      : streams_(streams), rendezvous_(rendezvous), everyone_(rendezvous.ranks()) {
    std::iota(everyone_.begin(), everyone_.end(), 0);
    const int version = communicators_.version();
    const int first = share_items(rendezvous, std::vector{version}).at(0).at(0);
    require(version == first, "its PyTorch has loaded NCCL ", version, ", but that of rank 0 has loaded ", first);
    if (everyone_.size() > 1) open({{kCollectives, everyone_}});
  }

  Route::Style style() const override { return Route::Style::kCollectives; }
  void connect(std::span<const std::shared_ptr<const Route>> routes) override;
  void expect_sends(std::span<const int> lanes) override { send_order_.assign(lanes.begin(), lanes.end()); }
  Receipt submit(Transfer transfer, bool in_background) override;

  void wait(Receipt receipt) override {
    Lane& lane = lanes_.at(receipt.first);
    const int64_t ending = receipt.second - lane.launched + std::ssize(lane.running);
    if (ending <= 0) return;
    require(receipt.second <= lane.launched, "a send in lane ", receipt.first, " is waited for before its turn");
    streams_.compute().await(lane.running.at(ending - 1).mark);
    lane.running.erase(lane.running.begin(), lane.running.begin() + ending);
  }

  void drain() override {
    for (const auto& [id, lane] : lanes_) wait({id, lane.submitted()});
  }

  Mover& mover() override { return streams_.compute(); }
  Mark mark() override { return streams_.compute().mark(); }
  void check() const override { communicators_.check(); }

 private:
  struct Marked {
    Transfer transfer;
    Mark mark;
  };
  struct Lane {
    std::deque<Marked> held;     // Each with the compute stream's work before it.
    std::deque<Marked> running;  // Each with its end, until the compute stream has waited for that.
    int64_t launched = 0;

    int64_t submitted() const { return launched + std::ssize(held); }
  };
  using Circle = std::pair<Purpose, std::vector<int>>;

  Circle for_messages(const Route& route) const {
    return {route.lane() < Boxing::kFirstSendLane ? kWithinStages : kBetweenStages, everyone_};
  }

  void open(const std::set<Circle>& circles);
  void launch(int id);
  void carry(const Route& route, const Route::Batch& batch, cudaStream_t stream);

  Streams& streams_;
  Rendezvous& rendezvous_;
  std::vector<int> everyone_;
  std::array<std::unique_ptr<Stream>, Boxing::kFirstSendLane + 1> lane_streams_;
  std::map<int, Lane> lanes_;
  std::deque<int> send_order_;
  std::map<Circle, ncclComm_t> circles_;  // Those that this rank is in.
  Communicators communicators_;           // Last, so that its kernels have ended before their streams do.
};

// A rank's note has the purpose, the size and the ranks of each circle that it lacks.
void NcclQueues::connect(std::span<const std::shared_ptr<const Route>> routes) {
  std::set<Circle> wanted;
  for (const auto& route : routes) {
    if (route->has_collectives()) wanted.insert({kCollectives, route->group()});
    if (route->has_messages()) wanted.insert(for_messages(*route));
  }
  std::erase_if(wanted, [&](const Circle& circle) { return circles_.contains(circle); });
  std::vector<int> own;
  for (const auto& [purpose, ranks] : wanted) {
    own.insert(own.end(), {purpose, static_cast<int>(ranks.size())});
    own.insert(own.end(), ranks.begin(), ranks.end());
  }
  for (const std::vector<int>& note : share_items(rendezvous_, own)) {
    for (auto at = note.begin(); at != note.end(); at += 2 + at[1])
      wanted.insert({static_cast<Purpose>(at[0]), {at + 2, at + 2 + at[1]}});
  }
  if (!wanted.empty()) open(wanted);
}

// All ranks call it with the same circles, and join them in one order.
void NcclQueues::open(const std::set<Circle>& circles) {
  std::vector<ncclUniqueId> own;
  for (const auto& [purpose, ranks] : circles) {
    if (ranks[0] == rendezvous_.rank()) own.push_back(communicators_.make_id());
  }
  const std::vector<std::vector<ncclUniqueId>> ids = share_items(rendezvous_, own);
  std::vector<size_t> used(ids.size());
  for (const auto& [purpose, ranks] : circles) {
    const ncclUniqueId& id = ids.at(ranks[0]).at(used[ranks[0]]++);
    const auto place = static_cast<int>(std::ranges::find(ranks, rendezvous_.rank()) - ranks.begin());
    if (place == std::ssize(ranks)) continue;
    circles_[{purpose, ranks}] =
        communicators_.join(id, static_cast<int>(ranks.size()), place, kMostBlocks.at(purpose));
  }
}

Queues::Receipt NcclQueues::submit(Transfer transfer, bool) {
  const int id = transfer.route->lane();
  lanes_[id].held.push_back({std::move(transfer), streams_.compute().mark()});
  if (id < Boxing::kFirstSendLane) launch(id);
  for (; !send_order_.empty() && !lanes_[send_order_.front()].held.empty(); send_order_.pop_front())
    launch(send_order_.front());
  return {id, lanes_[id].submitted()};
}

void NcclQueues::launch(int id) {
  std::unique_ptr<Stream>& stream = lane_streams_.at(std::min(id, Boxing::kFirstSendLane));
  if (!stream) stream = streams_.open();
  Lane& lane = lanes_[id];
  auto& [transfer, mark] = lane.running.emplace_back(std::move(lane.held.front()));
  lane.held.pop_front();
  ++lane.launched;
  stream->await(mark);
  for (int phase = 0; phase < Route::kPhases; ++phase) {
    carry(*transfer.route, transfer.route->begin(phase, transfer.memory, *stream),
          static_cast<cudaStream_t>(stream->handle()));
    transfer.route->end(phase, transfer.memory, *stream);
  }
  mark = stream->mark();
}

void NcclQueues::carry(const Route& route, const Route::Batch& batch, cudaStream_t stream) {
  if (!batch.collectives.empty()) {
    ncclComm_t group = circles_.at({kCollectives, route.group()});
    communicators_.issue(group, [&](const NcclLibrary& nccl) {
      for (const auto& [kind, dtype, bytes, source, result] : batch.collectives) {
        const auto sum = kind == BoxingKind::kAllReduce ? nccl.all_reduce : nccl.reduce_scatter;
        communicators_.expect(
            kind == BoxingKind::kAllGather
                ? nccl.all_gather(source, result, bytes, ncclUint8, group, stream)
                : sum(source, result, bytes / item_size(dtype), nccl_type(dtype), ncclSum, group, stream));
      }
    });
  }
  if (batch.sends.empty() && batch.receives.empty()) return;
  ncclComm_t all = circles_.at(for_messages(route));
  communicators_.issue(all, [&](const NcclLibrary& nccl) {
    for (const auto& [peer, bytes] : batch.sends)
      communicators_.expect(nccl.send(bytes.data(), bytes.size(), ncclUint8, peer, all, stream));
    for (const auto& [peer, bytes] : batch.receives)
      communicators_.expect(nccl.receive(bytes.data(), bytes.size(), ncclUint8, peer, all, stream));
  });
}

}  // namespace

std::unique_ptr<Queues> open_nccl_queues(Streams& streams, Rendezvous& rendezvous) {
  return std::make_unique<NcclQueues>(streams, rendezvous);
}

}  // namespace meshwright
