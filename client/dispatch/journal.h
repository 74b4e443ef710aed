#pragma once

#include <functional>

#include "client/dispatch/order.h"

namespace meshwright {

// What the workers have been told since the last snapshot. It lies on disk, but for the plans and the stored values
// that it names.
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
  // A value that the workers have taken from the user's files, or have decoded from the JPEG file in `source.whole`.
  struct Parked {
    Handle handle = 0;
    Holdings::Held value;
    Upload source;
  };
  // A checkpoint begins. `values` say where its tensors lay then.
  struct Saving {
    int64_t save = 0;
    std::shared_ptr<const std::vector<Holdings::Held>> values;
  };
  using Entry = std::variant<Ran, Released, Forgot, Saw, Parked, Saving>;

  Journal();
  Journal(const Journal&) = delete;
  Journal& operator=(const Journal&) = delete;
  ~Journal();

  void append(const Entry& entry);
  void for_each(const std::function<void(const Entry&)>& visit) const;
  // Takes out the run and all that came after it, and returns those entries.
  std::vector<Entry> retract(int64_t run);
  // In memory and on disk. None if it has no entries.
  int64_t bytes() const;
  // Of the batches and loaded values that the nodes keep for it.
  int64_t shelved_bytes() const;
  // Those that a replay would read.
  std::vector<std::shared_ptr<const UserFile>> files() const;
  // It keeps as many forgotten plans in memory, or as many files open, as it should.
  bool is_crowded() const;
  // Waits while the disk is far behind. Returns why it cannot be written to.
  std::optional<std::string> await_disk();

  // A snapshot begins here. Once it is whole, what came before can go.
  void mark();
  void drop_before_mark();
  void clear();

 private:
  class Volume;

  std::unique_ptr<Volume> earlier_;  // If there is a mark.
  std::unique_ptr<Volume> latest_;
  // In the latest volume. Where snapshots fail, it has more than one mark, so that they do not each cost a file.
  int64_t mark_ = 0;
};

}  // namespace meshwright
