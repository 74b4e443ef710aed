#include "comm/transports/verbs/network.h"

#include <algorithm>
#include <thread>

#include "comm/transports/verbs/memlock.h"
#include "comm/transports/verbs/survey.h"

#include "comm/collectives/link_error.h"

namespace meshwright::verbs {
namespace {

// Gives the item at `index` of each rank's list. All ranks run the same build, so they agree on an item's bytes.
template <class Item>
std::vector<Item> swap_items(Rendezvous& rendezvous, const std::vector<Item>& own, size_t index = 0) {
  static_assert(std::is_trivially_copyable_v<Item>);
  const auto bytes = std::as_bytes(std::span(own));
  std::vector<Item> items;
  for (const Rendezvous::Note& note : rendezvous.share({bytes.begin(), bytes.end()})) {
    require(note.size() == bytes.size(), "rank ", items.size(), " sent an RDMA address of the wrong size");
    std::memcpy(&items.emplace_back(), &note[index * sizeof(Item)], sizeof(Item));
  }
  return items;
}

}  // namespace

Network::Network(Rendezvous& rendezvous, const std::string& interface, const Settings& settings)
    : between_probes_(settings.between_probes) {
  raise_memlock_limit();
  const std::vector<Outlet> outlets = outlets_of(survey_ports(interface));
  const Outlet outlet = best_outlet(outlets, common_fabric(swap_items<Reach>(rendezvous, {reach_of(outlets)})));
  const std::vector<Address> addresses = swap_items<Address>(rendezvous, {outlet.address});
  Settings agreed = settings;
  for (const Address& address : addresses) {
    agreed.largest_request = std::min<size_t>(agreed.largest_request, address.largest_message);
  }

  const int ranks = rendezvous.ranks();
  device_.emplace(outlet, ranks * Peer::requests(agreed));
  std::vector<Peer::Ends> own;
  for (int rank = 0; rank < ranks; ++rank) own.push_back(peers_.emplace_back(*device_, rank, agreed).ends());
  const std::vector<Peer::Ends> ends = swap_items(rendezvous, own, rendezvous.rank());
  for (int rank = 0; rank < ranks; ++rank) {
    peers_[rank].connect(ends[rank], addresses[rank]);
    check_reached(rank);
  }
  // A packet for an end that is not yet connected would be dropped.
  rendezvous.share({});
  greet();
  // No rank may leave while another still greets it.
  rendezvous.share({});
}

// An active port can still be cut off from the others. That shows now, and not as a lost peer in the first step.
void Network::greet() {
  for (Peer& each : peers_) each.probe();
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    for (progress(); !peers_[rank].idle() && peers_[rank].failure().empty(); progress()) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    check_reached(rank);
  }
}

void Network::check_reached(int rank) const {
  if (peers_[rank].failure().empty()) return;
  fail_link("it cannot reach rank ", rank, " from ", describe(device_->outlet()), ": ", peers_[rank].failure(),
            ". Name another port's interface in cluster.interface, or set cluster.transport to mpi.");
}

Peer& Network::peer(int rank) {
  require(rank >= 0 && rank < std::ssize(peers_), "there is no rank ", rank, " among ", peers_.size());
  return peers_[rank];
}

void Network::set_arena(std::span<std::byte> arena) {
  if (arena_ && arena_->addr == arena.data() && arena_->length == arena.size()) return;
  // First, or the pages that both have would count twice against the memlock limit.
  arena_.reset();
  if (!arena.empty()) arena_ = device_->pin(arena, /*writable=*/true, "register the worker's tensors");
}

std::shared_ptr<const ibv_mr> Network::region_for(std::span<const std::byte> bytes, bool writable) {
  if (arena_) {
    const auto* start = static_cast<const std::byte*>(arena_->addr);
    if (bytes.data() >= start && bytes.data() + bytes.size() <= start + arena_->length) return arena_;
  }
  return device_->pin(bytes, writable, "register a message");
}

void Network::progress() {
  std::array<ibv_wc, 32> room;
  for (size_t count = room.size(); count == room.size();) {
    const std::span<ibv_wc> completions = device_->poll(room);
    for (const ibv_wc& completion : completions) peers_.at(Peer::rank_of(completion)).complete(completion);
    count = completions.size();
  }
  for (Peer& each : peers_) each.post_waiting();

  const auto now = std::chrono::steady_clock::now();
  if (now < next_probe_) return;
  next_probe_ = now + between_probes_;
  device_->note_events();
  for (Peer& each : peers_) {
    if (each.awaited()) each.probe();
  }
}

}  // namespace meshwright::verbs
