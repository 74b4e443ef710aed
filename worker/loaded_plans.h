#pragma once

#include <list>

#include "comm/control/message.h"
#include "worker/executor.h"

namespace meshwright {

// The plans that a worker has been given. An executor, with its kernels and constants, takes many times the memory of
// its encoded plan, and none of that is in the pool. So only the latest are kept, and the others are made again.
class LoadedPlans {
 public:
  using Prepare = std::function<std::unique_ptr<Executor>(std::span<const std::byte> encoded, Sizing)>;

  explicit LoadedPlans(Prepare prepare) : prepare_(std::move(prepare)) {}

  void load(int id, Blob encoded, Sizing sizing) {
    plans_.try_emplace(id, Entry{std::move(encoded), std::move(sizing)});
  }
  void unload(int id);
  // `use` is told whether this is the plan's first run, or its last had other sizes. All ranks are told the same.
  void run(int id, const Ints& sizes, const std::function<void(Executor&, bool is_first)>& use);

 private:
  struct Entry {
    Blob encoded;
    Sizing sizing;
    std::optional<Ints> last_sizes;
    std::unique_ptr<Executor> executor;
    int64_t bytes = 0;  // The executor's.
    std::list<int>::iterator place;
  };

  void drop_executor(Entry& entry);

  Prepare prepare_;
  std::map<int, Entry> plans_;
  std::list<int> prepared_;  // The one that ran last is last.
  int64_t prepared_bytes_ = 0;
};

}  // namespace meshwright
