#pragma once

#include <span>
#include <vector>

#include "comm/collectives/mover.h"
#include "comm/collectives/transport.h"
#include "ir/plan.h"

namespace meshwright {

// How one rank carries out one Boxing, worked out once for all its runs.
//
// Every collective or send is one exchange in which each rank sends each other rank the elements that the other needs
// of what it holds. Within a bucket, small or scattered parts travel packed in one message for each peer, and large
// contiguous ones straight from and into their buffers. A large all-reduce is a reduce-scatter and then an all-gather.
class Route {
 public:
  // The dense pieces of the conversions' sources and results, in order. Null for those that lie on other ranks.
  struct Memory {
    std::vector<const std::byte*> sources;
    std::vector<std::byte*> results;
    std::byte* scratch = nullptr;
  };
  static constexpr int kPhases = 2;

  // With kCollectives, gathers and reductions are left to the transport's own collectives. Parts that are uneven or
  // scattered pass through slots of one size. Where that transport cannot reduce, it gathers the terms.
  enum class Style : uint8_t { kExchanges, kCollectives };

  // An all-reduce or reduce-scatter that sums reals, or an all-gather, among all of the group. It may be in place.
  struct Collective {
    BoxingKind kind;
    DType dtype;
    size_t bytes;  // Of the smaller of its source and its result.
    const std::byte* source = nullptr;
    std::byte* result = nullptr;
  };

  // What one phase asks of the transport. No message is empty.
  struct Batch {
    std::vector<Send> sends;
    std::vector<Receive> receives;
    std::vector<Collective> collectives;

    bool empty() const { return sends.empty() && receives.empty() && collectives.empty(); }
  };

  // Bytes of one of the memory's sources or results, on their way to or from one peer.
  struct Message {
    size_t buffer;
    int peer;
    Run bytes;
  };

  Route(const std::vector<Buffer>& buffers, const Boxing& boxing, Seat seat, Style style = Style::kExchanges);
  // For an exchange whose sizes only the data decides. Both ends list the messages between them in the same order.
  Route(int lane, const std::vector<Message>& outgoing, const std::vector<Message>& incoming);

  int lane() const { return lane_; }
  // The ranks that have a part in the same exchange, in order, which they all agree on. Empty if this rank has none.
  const std::vector<int>& group() const { return group_; }
  bool has_collectives() const { return !natives_.empty(); }
  bool has_messages() const;
  size_t scratch_bytes() const { return scratch_bytes_; }
  size_t sent_bytes() const { return sent_bytes_; }
  // Each phase is begun, and ended once its batch has been carried.
  Batch begin(int phase, const Memory& memory, Mover& mover) const;
  void end(int phase, const Memory& memory, Mover& mover) const;
  // For a boxing that does not communicate.
  void run_locally(const Memory& memory, Mover& mover) const;

 private:
  // Some of one buffer's elements, on their way to or from one peer.
  struct Parcel {
    size_t conversion;
    int peer;
    Slice slice;
    bool staged = false;  // It passes through scratch memory.
    bool shared = false;  // It travels in the peer's one packed message.
    size_t offset = 0;    // In scratch memory if staged, else in the buffer.
  };
  struct Package {
    int peer;
    size_t offset;
    size_t size;
  };
  // What one rank makes of its own elements, and of the terms that it receives for them.
  struct Merge {
    size_t conversion;
    Slice source;
    Slice result;
    std::optional<size_t> staging;  // Where the source is packed, if it is scattered.
    std::vector<size_t> terms;      // Incoming parcels in rank order. None for a plain copy.
    int own_place = 0;              // Among the terms.
  };
  struct Phase {
    bool sends_results = false;
    std::vector<Parcel> outgoing;
    std::vector<Parcel> incoming;
    std::vector<Package> packed_out;
    std::vector<Package> packed_in;
    std::vector<Merge> merges;
  };
  struct Element {
    DType dtype;
    Reduction reduction = Reduction::kSum;
    size_t neutral_bytes = 0;  // Of a result that starts out neutral.
    bool reduces = false;
  };
  // A conversion that a collective carries: straight from buffer to buffer, unless it has parts to pack.
  struct Native {
    size_t conversion;
    Collective collective;
    std::vector<std::pair<Slice, size_t>> packed;  // Each with its offset in scratch memory, as are the rest.
    std::vector<std::pair<Slice, size_t>> unpacked;
    size_t source = 0;
    size_t result = 0;
    std::vector<size_t> terms;
    size_t term_bytes = 0;
  };
  class Builder;

  void finish(const Merge& merge, const Phase& phase, const Memory& memory, Mover& mover) const;

  int lane_;
  std::vector<int> group_;
  std::vector<Native> natives_;    // They go in the first phase.
  std::vector<Element> elements_;  // By conversion.
  std::array<Phase, kPhases> phases_;
  size_t scratch_bytes_ = 0;
  size_t sent_bytes_ = 0;
};

}  // namespace meshwright
