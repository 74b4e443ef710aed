#pragma once

#include <condition_variable>
#include <deque>

#include "comm/control/task_thread.h"
#include "launch/client/order.h"

namespace meshwright {

// What the workers have been told since the last snapshot. Uploads beyond a few megabytes go to a file that has no
// name, on a thread of the journal's own.
class Journal {
 public:
  struct Ran {
    Order order;
    std::shared_ptr<const KnownPlan> plan;
  };
  struct Released {
    std::vector<Handle> handles;
  };
  struct Forgot {
    std::vector<int64_t> segments;
    std::vector<int> plans;
    int64_t bytes = 0;  // Theirs, which earlier entries may still hold.
  };
  // A read from which the script has taken a shape.
  struct Saw {
    Handle handle = 0;
    Holdings::Held value;
    Bytes bytes;
  };
  using Entry = std::variant<Ran, Released, Forgot, Saw>;

  void append(Entry entry);
  const std::deque<Entry>& entries() const { return entries_; }
  // In memory and on disk.
  int64_t bytes() const { return sizes_.memory + sizes_.spilled; }
  // It holds as much in memory as it should.
  bool is_crowded() const;
  // Waits while the disk is far behind. Returns why it could not be written to, once.
  std::optional<std::string> await_disk();

  // A snapshot begins here. Once it is whole, what came before can go.
  void mark();
  void drop_before_mark();

 private:
  struct Sizes {
    int64_t memory = 0;
    int64_t spilled = 0;
  };

  void keep(const std::shared_ptr<Upload>& upload);

  std::deque<Entry> entries_;
  Sizes sizes_;
  size_t marked_entries_ = 0;
  Sizes marked_sizes_;
  std::shared_ptr<const Descriptor> file_;  // For what has come since the mark.
  int64_t file_bytes_ = 0;

  std::mutex mutex_;  // Guards these.
  std::condition_variable spilled_;
  int64_t unspilled_bytes_ = 0;
  std::optional<std::string> problem_;
  TaskThread thread_;
};

}  // namespace meshwright
