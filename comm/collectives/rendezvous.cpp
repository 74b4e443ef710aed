#include "comm/collectives/rendezvous.h"

#include <fcntl.h>

#include <cstring>

#include "base/error.h"
#include "comm/control/worker_link.h"

namespace meshwright {
namespace {

// A rank's part of a fence is its note's size and then the note. All parts come back in the order of the ranks.
class FenceRendezvous final : public Rendezvous {
 public:
  FenceRendezvous(int rank, int ranks) : rank_(rank), ranks_(ranks) { fcntl(kFenceDescriptor, F_SETFD, FD_CLOEXEC); }

  int rank() const override { return rank_; }
  int ranks() const override { return ranks_; }

  std::vector<Note> share(const Note& own) override {
    if (ranks_ == 1) return {own};
    size_t size = own.size();
    Bytes part(sizeof size + size);
    std::memcpy(part.data(), &size, sizeof size);
    std::ranges::copy(own, part.begin() + sizeof size);
    link_.send(Message(wire::FenceT(), rank_, Blob::of(std::move(part))));
    const std::optional<Message> all =
        link_.receive([](const Message&, size_t bytes) { return Blob::allocate(bytes); });
    require(all.has_value(), "its daemon has gone");
    std::vector<Note> notes;
    for (std::span rest = all->payload.bytes; rest.size() >= sizeof size; rest = rest.subspan(size)) {
      std::memcpy(&size, rest.data(), sizeof size);
      rest = rest.subspan(sizeof size);
      require(size <= rest.size(), "a worker's note to the others is cut short");
      notes.emplace_back(rest.data(), rest.data() + size);
    }
    require(std::ssize(notes) == ranks_, notes.size(), " workers have met instead of ", ranks_);
    return notes;
  }

 private:
  WorkerLink link_{Descriptor(kFenceDescriptor)};
  int rank_;
  int ranks_;
};

}  // namespace

std::unique_ptr<Rendezvous> meet_at_daemons(int rank, int ranks) {
  return std::make_unique<FenceRendezvous>(rank, ranks);
}

}  // namespace meshwright
