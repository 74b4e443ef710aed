#pragma once

#include <filesystem>
#include <map>

#include "base/task_thread.h"
#include "comm/control/channel.h"

namespace meshwright {

// One job's snapshots on this node, and the copies that go to and from other nodes. The disk's work is done on `disk`,
// and each answer comes on the event loop, unless the shelf has gone. Its files go with it.
class SnapshotShelf : public std::enable_shared_from_this<SnapshotShelf> {
 public:
  using Reply = std::function<void(Message)>;

  SnapshotShelf(EventLoop& loop, TaskThread& disk, std::filesystem::path folder, Secret key);
  SnapshotShelf(const SnapshotShelf&) = delete;
  SnapshotShelf& operator=(const SnapshotShelf&) = delete;
  ~SnapshotShelf();

  const std::filesystem::path& folder() const { return folder_; }
  // With a Piece, or a Failure.
  void recall(const wire::RecallT& wanted, int rank, Reply reply);
  // With a Copied.
  void store(const wire::ReplicaT& place, Blob bytes, Reply reply);
  void keep(int64_t snapshot);

  // Sends the buddy its part of the rank's file. `done` gets the problem, if there was one.
  void replicate(const wire::SaveT& order, int rank, double patience, std::function<void(const std::string&)> done);
  void stop_replicating() { copies_.clear(); }

 private:
  struct Copy {
    wire::SaveT order;
    int rank = 0;
    std::function<void(const std::string&)> done;
    OwnedChannel channel;
    int64_t sent = 0;
    int unanswered = 0;
    int64_t silent_ticks = 0;
    Subscription ticks;
  };

  void on_disk(std::function<Message()> work, Reply reply);
  void send_more(const std::shared_ptr<Copy>& copy);
  void finish(const std::weak_ptr<Copy>& copy, const std::string& problem);

  EventLoop& loop_;
  TaskThread& disk_;
  std::filesystem::path folder_;
  Secret key_;
  std::map<int, std::shared_ptr<Copy>> copies_;  // By rank. Nothing else keeps one alive.
};

}  // namespace meshwright
