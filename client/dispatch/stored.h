#pragma once

#include <map>

#include "client/dispatch/holdings.h"
#include "client/dispatch/roster.h"
#include "comm/files/user_file.h"
#include "ir/region.h"

namespace meshwright {

// A value whose bytes lie in files, so that they need not pass through the script's process.
struct Stored {
  // So many rows that replace a copy's, in another file beside it, as a snapshot writes them.
  struct Changes {
    int64_t rows = 0;
    std::string name;
    int64_t offset = 0;
    int64_t recipe_bytes = 0;  // With a recipe, the copy itself has nothing.
  };
  // On a node's shelf.
  struct Copy {
    int node = 0;  // Its id.
    Endpoint endpoint;
    std::string name;
    int64_t offset = 0;
    Changes changes;
  };
  // It lies in a user's file from `offset` on, or else in each of the copies.
  struct Part {
    Region region;
    std::shared_ptr<const UserFile> file;
    int64_t offset = 0;
    std::vector<Copy> copies;
    int term = 0;  // Of a partial value.
  };

  TensorType type;
  std::vector<Part> parts;
  Reduction reduction = Reduction::kSum;
  const char* what = "a batch";       // For messages.
  bool is_read_only = false;          // Its one file, for the script.
  bool may_be_overwritten = false;    // Its files, by the script.
  std::shared_ptr<const void> lease;  // The nodes keep the copies for as long as it is held.

  bool is_on_shelves() const { return !parts.at(0).file; }
  // A large matrix in a read-only file, which workers that offload need not copy to their own.
  bool may_be_read_in_place(DType wanted) const;
  // The one that the reader's node has, or else any on the roster. Throws if all have gone.
  const Copy& copy_for(const Part& part, const Roster& roster, size_t node) const;
};
using StoredPtr = std::shared_ptr<const Stored>;

// An input that is not yet on the workers: all its bytes, dense, unless it is stored.
struct Upload {
  Blob whole;
  StoredPtr stored;
};

// For a value that no plan has placed yet: an even share on every rank.
Placement spread_over(int ranks, const Stored& stored);

// The Fill for each node by which its workers read their pieces of some values.
class FillOrders {
 public:
  explicit FillOrders(const Roster& roster) : roster_(roster) {}

  // The value's type may differ from the stored one's, but not its shape.
  void add(Handle handle, const Holdings::Held& value, const Stored& stored);
  // By node. Each node of a value's mesh has one.
  std::map<size_t, wire::FillT>& by_node() { return orders_; }

 private:
  int source_for(const UserFile* file, const Stored::Copy& copy, size_t node);
  wire::PartT describe(const Stored& stored, const Stored::Part& part, size_t node);

  const Roster& roster_;
  std::map<size_t, wire::FillT> orders_;
  std::map<std::tuple<size_t, const UserFile*, int, std::string>, int> sources_;
};

}  // namespace meshwright
