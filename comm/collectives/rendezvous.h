#pragma once

#include <cstddef>
#include <memory>
#include <vector>

namespace meshwright {

// How ranks swap addresses before they have a transport.
class Rendezvous {
 public:
  using Note = std::vector<std::byte>;

  virtual ~Rendezvous() = default;

  virtual int rank() const = 0;
  virtual int ranks() const = 0;
  // Every rank calls it, equally often. Gives each rank's note, which may be empty.
  virtual std::vector<Note> share(const Note& own) = 0;
};

// By way of the daemons, whose fences the launcher relays. A process can have only one.
std::unique_ptr<Rendezvous> meet_at_daemons(int rank, int ranks);

}  // namespace meshwright
