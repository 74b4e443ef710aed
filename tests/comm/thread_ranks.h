#pragma once

#include <barrier>
#include <future>

#include "comm/collectives/rendezvous.h"

namespace meshwright {

class ThreadRendezvous final : public Rendezvous {
 public:
  ThreadRendezvous(int rank, std::vector<Note>& board, std::barrier<>& all) : rank_(rank), board_(board), all_(all) {}
  ~ThreadRendezvous() override { all_.arrive_and_drop(); }

  int rank() const override { return rank_; }
  int ranks() const override { return static_cast<int>(board_.size()); }
  std::vector<Note> share(const Note& own) override {
    board_[rank_] = own;
    all_.arrive_and_wait();
    std::vector<Note> notes = board_;
    all_.arrive_and_wait();
    return notes;
  }

 private:
  int rank_;
  std::vector<Note>& board_;
  std::barrier<>& all_;
};

// Runs `body` for each rank on a thread of its own. Gives the results, or throws what the first rank to throw did.
template <class Body>
auto on_threads(int ranks, Body body) {
  using Result = std::invoke_result_t<Body, Rendezvous&>;
  std::vector<Rendezvous::Note> board(ranks);
  std::barrier<> all(ranks);
  std::vector<std::future<Result>> running;
  running.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    running.push_back(std::async(std::launch::async, [&, rank] {
      ThreadRendezvous rendezvous(rank, board, all);
      return body(rendezvous);
    }));
  }
  std::vector<Result> results;
  results.reserve(ranks);
  for (auto& each : running) results.push_back(each.get());
  return results;
}

}  // namespace meshwright
