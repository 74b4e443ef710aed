#include "daemon/snapshot_shelf.h"

#include "comm/control/snapshot_files.h"

namespace meshwright {
namespace {

constexpr int64_t kReplicaPartBytes = int64_t{2} << 20;
constexpr int kReplicaPartsAhead = 3;

}  // namespace

SnapshotShelf::SnapshotShelf(EventLoop& loop, TaskThread& disk, std::filesystem::path folder, Secret key)
    : loop_(loop), disk_(disk), folder_(std::move(folder)), key_(std::move(key)) {
  std::error_code error;
  std::filesystem::create_directory(folder_, error);
  require(!error, "cannot make ", folder_.string(), ": ", error.message());
}

SnapshotShelf::~SnapshotShelf() {
  disk_.post([folder = folder_] {
    std::error_code ignored;
    std::filesystem::remove_all(folder, ignored);
  });
}

void SnapshotShelf::on_disk(std::function<Message()> work, Reply reply) {
  disk_.post([shelf = weak_from_this(), loop = &loop_, work = std::move(work), reply = std::move(reply)]() mutable {
    Message answer;
    try {
      answer = work();
    } catch (const std::exception& error) {
      answer = Message(failure_of(error.what()));
    }
    loop->post([shelf, reply = std::move(reply), answer = std::move(answer)] {
      if (!shelf.expired()) reply(answer);
    });
  });
}

void SnapshotShelf::recall(const wire::RecallT& wanted, int rank, Reply reply) {
  auto read = [folder = folder_, wanted, rank] {
    require(wanted.bytes >= 0 && static_cast<uint64_t>(wanted.bytes) <= kLargestPayload, "no piece has that size");
    const Blob piece = Blob::allocate(wanted.bytes);
    if (wanted.bytes > 0)
      open_snapshot(folder, wanted.snapshot, wanted.file, Access::kRead).read_at(wanted.offset, piece.bytes);
    return Message(wire::PieceT(), rank, piece);
  };
  on_disk(read, std::move(reply));
}

void SnapshotShelf::store(const wire::ReplicaT& place, Blob bytes, Reply reply) {
  auto write = [folder = folder_, place, bytes = std::move(bytes)] {
    open_snapshot(folder, place.snapshot, place.file, Access::kWrite).write_at(place.offset, bytes.bytes);
    return Message(wire::CopiedT());
  };
  on_disk(write, std::move(reply));
}

void SnapshotShelf::keep(int64_t snapshot) {
  disk_.post([folder = folder_, snapshot] { remove_snapshots_before(folder, snapshot); });
}

void SnapshotShelf::replicate(const wire::SaveT& order, int rank, double patience,
                              std::function<void(const std::string&)> done) {
  const Endpoint buddy = Endpoint::parse(order.buddy);
  const std::weak_ptr<Copy> weak = copies_[rank] = std::make_shared<Copy>(Copy{order, rank, std::move(done)});
  connect(loop_, buddy, key_, [this, weak, patience](std::shared_ptr<Channel> channel, const Refusal& refusal) {
    const std::shared_ptr<Copy> copy = weak.lock();
    if (!copy) return;
    if (!channel) return finish(copy, refusal.text);
    copy->channel = OwnedChannel(std::move(channel));
    copy->ticks = loop_.every(kTick, [this, weak, patience] {
      if (seconds_of_ticks(++weak.lock()->silent_ticks) > patience)
        finish(weak, concat("no answer within ", patience, " s"));
    });
    auto hear = [this, weak](const Message& answer) {
      if (const auto* failure = answer.as<wire::FailureT>()) return finish(weak, failure->text);
      const std::shared_ptr<Copy> own = weak.lock();
      --own->unanswered;
      own->silent_ticks = 0;
      send_more(own);
    };
    copy->channel->start(hear, [this, weak](const std::string& reason) { finish(weak, reason); });
    send_more(copy);
  });
}

void SnapshotShelf::send_more(const std::shared_ptr<Copy>& copy) {
  while (copy->unanswered < kReplicaPartsAhead && copy->sent < copy->order.replicated_bytes) {
    wire::RecallT part;
    part.snapshot = copy->order.snapshot;
    part.file = copy->rank;
    part.offset = copy->sent;
    part.bytes = std::min(kReplicaPartBytes, copy->order.replicated_bytes - copy->sent);
    copy->sent += part.bytes;
    ++copy->unanswered;
    recall(part, -1, [this, part, weak = std::weak_ptr(copy)](const Message& piece) {
      if (weak.expired()) return;
      if (const auto* failure = piece.as<wire::FailureT>()) return finish(weak, failure->text);
      wire::ReplicaT place;
      place.snapshot = part.snapshot;
      place.file = part.file;
      place.offset = part.offset;
      weak.lock()->channel->send(Message(place, -1, piece.payload));
    });
  }
  if (copy->unanswered == 0) finish(copy, "");
}

void SnapshotShelf::finish(const std::weak_ptr<Copy>& copy, const std::string& problem) {
  const std::shared_ptr<Copy> ended = copy.lock();
  copies_.erase(ended->rank);
  ended->done(problem);
}

}  // namespace meshwright
