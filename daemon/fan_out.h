#pragma once

#include <map>
#include <optional>

#include "comm/control/message.h"

namespace meshwright {

// Lets the script speak to a node and not to each of its ranks: one order becomes an order for each worker, and their
// answers become one.
class FanOut {
 public:
  FanOut(int first_rank, int ranks) : first_(first_rank), ranks_(ranks) {}

  // Each of the results names its rank.
  std::vector<Message> spread(Message order);
  // What the script is to hear, if this answer was the last that was missing or stands for itself.
  std::optional<Message> merge(Message answer);

 private:
  std::vector<int> ranks_in(const Mesh& mesh) const;
  std::vector<Message> scatter(const wire::ScatterT& order, const Blob& pieces) const;
  std::vector<Message> collect(const wire::CollectT& order);
  std::optional<Message> merge_piece(Message piece);
  bool is_last(wire::Body kind, int64_t run = 0);

  int first_;
  int ranks_;
  std::map<std::pair<wire::Body, int64_t>, int> heard_;
  bool all_found_ = true;
  std::vector<int> refusing_;
  size_t awaited_pieces_ = 0;
  std::map<int, Blob> pieces_;
};

}  // namespace meshwright
