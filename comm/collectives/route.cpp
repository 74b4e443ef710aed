#include "comm/collectives/route.h"

#include <algorithm>
#include <map>
#include <utility>

#include "comm/collectives/reduce.h"

namespace meshwright {
namespace {

constexpr size_t kPackedBelow = Boxing::kPackedBelow;
constexpr size_t kAlignment = Boxing::kPackingAlignment;

}  // namespace

class Route::Builder {
 public:
  Builder(Route& route, const std::vector<Buffer>& buffers, const Boxing& boxing, Seat seat)
      : route_(route), buffers_(buffers), boxing_(boxing), seat_(seat) {
    route.phases_[1].sends_results = true;
  }

  void build() {
    for (size_t index = 0; index < boxing_.conversions.size(); ++index) {
      const Buffer& from = buffers_[boxing_.conversions[index].from];
      const Buffer& to = buffers_[boxing_.conversions[index].to];
      boxing_.kind == BoxingKind::kSend ? add_send(index, from, to) : add_collective(index, from, to);
    }
    for (Phase& phase : route_.phases_) {
      phase.packed_out = lay_out(phase.outgoing);
      phase.packed_in = lay_out(phase.incoming);
      for (const Parcel& parcel : phase.outgoing) route_.sent_bytes_ += parcel.slice.bytes();
    }
  }

 private:
  using Regions = std::vector<Region>;  // By place in the group.

  Region piece(const Buffer& buffer, int rank) const { return buffer.piece({rank, seat_.turn, seat_.turns}); }

  Regions pieces(const Buffer& buffer) const {
    Regions regions;
    for (const int rank : group_) regions.push_back(piece(buffer, rank));
    return regions;
  }

  // Where the source is not split, the receiver takes the copy or the term at its own place in the sender's mesh.
  static bool supplies(const Buffer& from, int sender, const Buffer& to, int receiver) {
    const int twin =
        from.mesh.contains(receiver) ? receiver : from.mesh.first + (receiver - to.mesh.first) % from.mesh.ranks();
    for (size_t axis = 0; axis < from.layout.size(); ++axis) {
      if (!from.layout[axis].is_split() && from.mesh.coordinate(sender, axis) != from.mesh.coordinate(twin, axis))
        return false;
    }
    return true;
  }

  void add_send(size_t index, const Buffer& from, const Buffer& to) {
    route_.elements_.push_back({from.type.dtype});
    Phase& phase = route_.phases_[0];
    const int rank = seat_.rank;
    const Region held = from.mesh.contains(rank) ? piece(from, rank) : Region();
    const Region wanted = to.mesh.contains(rank) ? piece(to, rank) : Region();
    for (int peer = to.mesh.first; from.mesh.contains(rank) && to.mesh.contains(peer); ++peer) {
      if (!supplies(from, rank, to, peer)) continue;
      if (peer == rank) {
        phase.merges.push_back(merge_own(index, held, wanted, wanted, false));
      } else {
        phase.outgoing.push_back(parcel(index, peer, held, intersect(held, piece(to, peer))));
      }
    }
    for (int peer = from.mesh.first; to.mesh.contains(rank) && from.mesh.contains(peer); ++peer) {
      if (peer == rank || !supplies(from, peer, to, rank)) continue;
      phase.incoming.push_back(parcel(index, peer, wanted, intersect(piece(from, peer), wanted)));
    }
  }

  void add_collective(size_t index, const Buffer& from, const Buffer& to) {
    if (!from.mesh.contains(seat_.rank)) return route_.elements_.push_back({from.type.dtype});
    place_ = from.mesh.coordinate(seat_.rank, boxing_.axis);
    group_.clear();
    for (int place = 0; place < from.mesh.axes[boxing_.axis]; ++place) {
      group_.push_back(seat_.rank + (place - place_) * from.mesh.stride(boxing_.axis));
    }
    const Sbp& before = from.layout[boxing_.axis];
    const Sbp& after = to.layout[boxing_.axis];
    const TensorType result{to.type.dtype, to.local_shape(seat_)};
    const bool masked = boxing_.kind == BoxingKind::kMask && place_ != 0;
    const bool neutral = masked || boxing_.kind == BoxingKind::kPad;
    route_.elements_.push_back({result.dtype, (before.is_partial() ? before : after).reduction,
                                static_cast<size_t>(neutral ? result.bytes() : 0), before.is_partial()});
    if (masked) return;
    if (boxing_.kind != BoxingKind::kAllReduce || static_cast<size_t>(result.bytes()) < kPackedBelow) {
      const Regions wanted = pieces(to);
      return move(route_.phases_[0], index, pieces(from), wanted, wanted[place_], before.is_partial());
    }
    const Region flat = whole_region({result.elements()});
    const Regions everything(group_.size(), flat);
    Regions shares;
    for (int place = 0; place < std::ssize(group_); ++place) {
      shares.push_back(intersect(flat, {{share_of(result.elements(), static_cast<int>(group_.size()), place)}}));
    }
    move(route_.phases_[0], index, everything, shares, flat, true);
    for (int place = 0; place < std::ssize(group_); ++place) {
      if (place == place_) continue;
      route_.phases_[1].outgoing.push_back(parcel(index, group_[place], flat, shares[place_]));
      route_.phases_[1].incoming.push_back(parcel(index, group_[place], flat, shares[place]));
    }
  }

  Parcel parcel(size_t index, int peer, const Region& piece, const Region& part) const {
    Parcel made{index, peer, Slice(piece, part, route_.elements_[index].dtype)};
    const std::optional<size_t> offset = made.slice.contiguous_offset();
    made.shared = made.slice.bytes() < kPackedBelow;  // Both ends must agree on this, so it rests on the size alone.
    made.staged = made.shared || !offset;
    made.offset = offset.value_or(0);
    return made;
  }

  // This rank has `held`, and ends with `wanted`. Its result buffer stores `stored`.
  Merge merge_own(size_t index, const Region& held, const Region& wanted, const Region& stored, bool reduces) {
    const DType dtype = route_.elements_[index].dtype;
    const Region own = intersect(held, wanted);
    Merge merge{index, Slice(held, own, dtype), Slice(stored, own, dtype)};
    const bool direct = merge.source.contiguous_offset() || (!reduces && merge.result.contiguous_offset());
    if (!direct) merge.staging = reserve(merge.source.bytes());
    return merge;
  }

  void move(Phase& phase, size_t index, const Regions& held, const Regions& wanted, const Region& stored,
            bool reduces) {
    Merge merge = merge_own(index, held[place_], wanted[place_], stored, reduces);
    merge.own_place = place_;
    for (int place = 0; place < std::ssize(group_); ++place) {
      if (place == place_ || !communicates(boxing_.kind)) continue;
      phase.outgoing.push_back(parcel(index, group_[place], held[place_], intersect(held[place_], wanted[place])));
      phase.incoming.push_back(parcel(index, group_[place], stored, intersect(held[place], wanted[place_])));
      if (!reduces) continue;
      phase.incoming.back().staged = true;
      merge.terms.push_back(phase.incoming.size() - 1);
    }
    phase.merges.push_back(std::move(merge));
  }

  size_t reserve(size_t bytes) {
    return std::exchange(route_.scratch_bytes_,
                         route_.scratch_bytes_ + (bytes + kAlignment - 1) / kAlignment * kAlignment);
  }

  std::vector<Stretch> lay_out(std::vector<Parcel>& parcels) {
    std::map<int, std::vector<Parcel*>> by_peer;
    for (Parcel& parcel : parcels) {
      if (parcel.shared) by_peer[parcel.peer].push_back(&parcel);
    }
    std::vector<Stretch> packed;
    for (const auto& [peer, shared] : by_peer) {
      const size_t start = route_.scratch_bytes_;
      for (Parcel* parcel : shared) parcel->offset = reserve(parcel->slice.bytes());
      if (route_.scratch_bytes_ > start) packed.push_back({peer, start, route_.scratch_bytes_ - start});
    }
    for (Parcel& parcel : parcels) {
      if (parcel.staged && !parcel.shared) parcel.offset = reserve(parcel.slice.bytes());
    }
    return packed;
  }

  Route& route_;
  const std::vector<Buffer>& buffers_;
  const Boxing& boxing_;
  Seat seat_;
  std::vector<int> group_;  // The ranks along the axis of the collective in hand.
  int place_ = 0;           // This rank's, among them.
};

Route::Route(const std::vector<Buffer>& buffers, const Boxing& boxing, Seat seat) {
  Builder(*this, buffers, boxing, seat).build();
}

std::unique_ptr<Exchange> Route::begin(int phase, const Memory& memory, Transport& transport, int lane) const {
  const Phase& own = phases_.at(phase);
  std::byte* scratch = memory.scratch;
  std::vector<Send> sends;
  std::vector<Receive> receives;
  for (const Stretch& packed : own.packed_out) sends.push_back({packed.peer, {scratch + packed.offset, packed.size}});
  for (const Stretch& packed : own.packed_in) receives.push_back({packed.peer, {scratch + packed.offset, packed.size}});
  for (const Parcel& out : own.outgoing) {
    const std::byte* buffer = own.sends_results ? memory.results[out.conversion] : memory.sources[out.conversion];
    if (out.staged) out.slice.pack(buffer, scratch + out.offset);
    if (!out.shared) sends.push_back({out.peer, {(out.staged ? scratch : buffer) + out.offset, out.slice.bytes()}});
  }
  for (const Parcel& in : own.incoming) {
    std::byte* home = in.staged ? scratch : memory.results[in.conversion];
    if (!in.shared) receives.push_back({in.peer, {home + in.offset, in.slice.bytes()}});
  }
  return sends.empty() && receives.empty() ? nullptr : transport.begin(lane, sends, receives);
}

void Route::end(int phase, const Memory& memory) const {
  const Phase& own = phases_.at(phase);
  for (const Parcel& in : own.incoming) {
    const bool is_term = elements_[in.conversion].reduces && !own.sends_results;
    if (in.staged && !is_term) in.slice.unpack(memory.scratch + in.offset, memory.results[in.conversion]);
  }
  for (const Merge& merge : own.merges) {
    finish(merge, own, memory.sources[merge.conversion], memory.results[merge.conversion], memory.scratch);
  }
}

void Route::run_locally(const Memory& memory) const {
  for (size_t index = 0; index < elements_.size(); ++index) {
    const Element& element = elements_[index];
    fill_neutral({memory.results[index], element.neutral_bytes}, element.dtype, element.reduction);
  }
  end(0, memory);
}

void Route::finish(const Merge& merge, const Phase& phase, const std::byte* source, std::byte* result,
                   std::byte* scratch) const {
  const std::optional<size_t> source_offset = merge.source.contiguous_offset();
  if (!source_offset && !merge.staging) return merge.source.pack(source, result + *merge.result.contiguous_offset());
  if (merge.staging) merge.source.pack(source, scratch + *merge.staging);
  const std::byte* own = merge.staging ? scratch + *merge.staging : source + *source_offset;
  if (merge.terms.empty()) return merge.result.unpack(own, result);

  std::vector<const std::byte*> terms;
  for (const size_t term : merge.terms) terms.push_back(scratch + phase.incoming[term].offset);
  terms.insert(terms.begin() + merge.own_place, own);
  const Element& element = elements_[merge.conversion];
  reduce(terms, {result + *merge.result.contiguous_offset(), merge.result.bytes()}, element.dtype, element.reduction);
}

}  // namespace meshwright
