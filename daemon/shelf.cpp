#include "daemon/shelf.h"

#include "comm/files/shelf_files.h"

namespace meshwright {
namespace {

constexpr int64_t kReplicaPartBytes = int64_t{2} << 20;
constexpr int kReplicaPartsAhead = 3;

}  // namespace

Shelf::Shelf(EventLoop& loop, TaskThread& disk, std::filesystem::path folder, Secret key)
    : loop_(loop), disk_(disk), folder_(std::move(folder)), key_(std::move(key)) {
  std::error_code error;
  std::filesystem::create_directory(folder_, error);
  require(!error, "cannot make ", folder_.string(), ": ", error.message());
}

Shelf::~Shelf() {
  disk_.post([folder = folder_] {
    std::error_code ignored;
    std::filesystem::remove_all(folder, ignored);
  });
}

void Shelf::on_disk(std::function<Message()> work, Reply reply) {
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

void Shelf::recall(const wire::RecallT& wanted, Reply reply) {
  auto read = [folder = folder_, wanted] {
    require(wanted.bytes >= 0 && wanted.bytes <= kTensorPartBytes, "no part has that size");
    const Blob part = Blob::allocate(wanted.bytes);
    open_on_shelf(folder, wanted.name, Access::kRead).read_at(wanted.offset, part.bytes);
    return Message(wire::PieceT(), -1, part);
  };
  on_disk(read, std::move(reply));
}

void Shelf::store(const wire::ReplicaT& place, Blob bytes, Reply reply) {
  auto write = [folder = folder_, place, bytes = std::move(bytes)] {
    open_on_shelf(folder, place.name, Access::kWrite).write_at(place.offset, bytes.bytes);
    return Message(wire::CopiedT());
  };
  on_disk(write, std::move(reply));
}

void Shelf::keep(const wire::KeepT& order) {
  disk_.post([folder = folder_, order] { remove_snapshots_before(folder, order.snapshot, order.bases); });
}

void Shelf::discard(const wire::DiscardT& order) {
  disk_.post([path = shelf_path(folder_, order.name), order] {
    std::error_code ignored;
    if (!order.is_prefix) return void(std::filesystem::remove(path, ignored));
    for (const std::filesystem::path& file : std::filesystem::directory_iterator(path.parent_path(), ignored)) {
      if (file.filename().string().starts_with(order.name)) std::filesystem::remove(file, ignored);
    }
  });
}

Subscription Shelf::replicate(const std::string& name, int64_t bytes, const Endpoint& buddy, double patience,
                              std::function<void(const std::string&)> done, std::map<int64_t, int64_t> holes) {
  const auto held = std::make_shared<Copy>(Copy{name, bytes, std::move(done), std::move(holes)});
  const std::weak_ptr<Copy> weak = held;
  connect(loop_, buddy, key_, [this, weak, patience](std::shared_ptr<Channel> channel, const Refusal& refusal) {
    const std::shared_ptr<Copy> copy = weak.lock();
    if (!copy) return;
    if (!channel) return finish(copy, refusal.text);
    copy->channel = OwnedChannel(std::move(channel));
    copy->ticks = loop_.every(kTick, [weak, patience] {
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
    copy->channel->start(hear, [weak](const std::string& reason) { finish(weak, reason); });
    send_more(copy);
  });
  return held;
}

void Shelf::send_more(const std::shared_ptr<Copy>& copy) {
  while (copy->unanswered < kReplicaPartsAhead && copy->sent < copy->bytes) {
    const auto hole = copy->holes.lower_bound(copy->sent);
    const int64_t end = hole == copy->holes.end() ? copy->bytes : std::min(hole->first, copy->bytes);
    if (end == copy->sent) {
      copy->sent += copy->holes.extract(hole).mapped();
      continue;
    }
    wire::RecallT part;
    part.name = copy->name;
    part.offset = copy->sent;
    part.bytes = std::min(kReplicaPartBytes, end - copy->sent);
    copy->sent += part.bytes;
    ++copy->unanswered;
    recall(part, [part, weak = std::weak_ptr(copy)](const Message& piece) {
      if (weak.expired() || !weak.lock()->done) return;
      if (const auto* failure = piece.as<wire::FailureT>()) return finish(weak, failure->text);
      wire::ReplicaT place;
      place.name = part.name;
      place.offset = part.offset;
      weak.lock()->channel->send(Message(place, -1, piece.payload));
    });
  }
  if (copy->unanswered == 0) finish(copy, "");
}

void Shelf::finish(const std::weak_ptr<Copy>& copy, const std::string& problem) {
  const std::shared_ptr<Copy> ended = copy.lock();
  ended->channel = {};
  ended->ticks.reset();
  std::exchange(ended->done, nullptr)(problem);
}

}  // namespace meshwright
