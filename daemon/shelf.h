#pragma once

#include <filesystem>
#include <map>

#include "base/task_thread.h"
#include "comm/control/channel.h"

namespace meshwright {

// One job's files on this node, and the copies that go to and from other nodes. The disk's work is done on `disk`,
// and each answer comes on the event loop, unless the shelf has gone. Its files go with it.
class Shelf : public std::enable_shared_from_this<Shelf> {
 public:
  using Reply = std::function<void(Message)>;

  Shelf(EventLoop& loop, TaskThread& disk, std::filesystem::path folder, Secret key);
  Shelf(const Shelf&) = delete;
  Shelf& operator=(const Shelf&) = delete;
  ~Shelf();

  const std::filesystem::path& folder() const { return folder_; }
  // With a Piece, or a Failure.
  void recall(const wire::RecallT& wanted, Reply reply);
  // With a Copied.
  void store(const wire::ReplicaT& place, Blob bytes, Reply reply);
  void keep(const wire::KeepT& order);
  void discard(const wire::DiscardT& order);

  // Sends the buddy the file's first bytes but for its holes, for as long as the result is held. `done` gets the
  // problem, if any.
  Subscription replicate(const std::string& name, int64_t bytes, const Endpoint& buddy, double patience,
                         std::function<void(const std::string&)> done, std::map<int64_t, int64_t> holes = {});

 private:
  struct Copy {
    std::string name;
    int64_t bytes = 0;
    std::function<void(const std::string&)> done;
    std::map<int64_t, int64_t> holes;  // Their sizes, by offset.
    OwnedChannel channel;
    int64_t sent = 0;
    int unanswered = 0;
    int64_t silent_ticks = 0;
    Subscription ticks;
  };

  void on_disk(std::function<Message()> work, Reply reply);
  void send_more(const std::shared_ptr<Copy>& copy);
  static void finish(const std::weak_ptr<Copy>& copy, const std::string& problem);

  EventLoop& loop_;
  TaskThread& disk_;
  std::filesystem::path folder_;
  Secret key_;
};

}  // namespace meshwright
