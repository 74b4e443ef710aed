#pragma once

#include <deque>

#include "base/process.h"
#include "daemon/shelf.h"

namespace meshwright {

// A Python process that runs DataLoader workers for a script, and the way between the two. It leaves each batch's large
// tensors on the shelf, in a file that is named by the number of its message, and the script hears of a batch once the
// buddy has a copy.
class Loader {
 public:
  // `on_end` is called once either side has gone, and may destroy the loader.
  Loader(EventLoop& loop, Shelf& shelf, std::shared_ptr<Channel> script, double patience, std::function<void()> on_end);
  Loader(const Loader&) = delete;
  Loader& operator=(const Loader&) = delete;
  ~Loader();

 private:
  struct Held {
    Message message;
    Subscription copying;
  };

  void from_python(Message message);
  void pass_on();
  void report_end();

  Shelf& shelf_;
  OwnedChannel script_;
  double patience_;
  std::string stem_ = "batch-" + random_hex(8);
  std::unique_ptr<Process> process_;
  OwnedChannel python_;
  Subscription reading_output_;
  std::string output_;  // The end of what it has written.
  std::string buddy_;
  int64_t messages_ = 0;
  std::deque<Held> held_;  // In order.
};

}  // namespace meshwright
