#include "comm/collectives/route.h"

#include <algorithm>
#include <map>
#include <utility>

#include "ir/channels_last.h"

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

  void build(Style style) {
    auto meshes = [&](Conversion ends) { return std::tie(buffers_[ends.from].mesh, buffers_[ends.to].mesh); };
    const bool follows_axis =
        boxing_.kind != BoxingKind::kSend && std::ranges::all_of(boxing_.conversions, [&](Conversion each) {
          return meshes(each) == meshes(boxing_.conversions[0]);
        });
    uses_collectives_ = follows_axis && style == Style::kCollectives;
    for (size_t index = 0; index < boxing_.conversions.size(); ++index) {
      const Conversion& ends = boxing_.conversions[index];
      const auto [from, to] = as_stored(buffers_[ends.from], buffers_[ends.to]);
      boxing_.kind == BoxingKind::kSend ? add_send(index, from, to) : add_collective(index, from, to);
    }
    route_.group_ = follows_axis ? group_ : everyone();
    for (Phase& phase : route_.phases_) {
      phase.packed_out = lay_out(phase.outgoing);
      phase.packed_in = lay_out(phase.incoming);
      for (const Parcel& parcel : phase.outgoing) route_.sent_bytes_ += parcel.slice.bytes();
    }
  }

 private:
  using Regions = std::vector<Region>;  // By place in the group.

  Region piece(const Buffer& buffer, int rank) const { return buffer.piece({rank, seat_.turn, seat_.turns}); }

  // The ranks of all its meshes, if this is one of them.
  std::vector<int> everyone() const {
    std::set<int> ranks;
    for (const auto& [from, to] : boxing_.conversions) {
      for (const Mesh* mesh : {&buffers_[from].mesh, &buffers_[to].mesh}) {
        for (int rank = mesh->first; mesh->contains(rank); ++rank) ranks.insert(rank);
      }
    }
    return ranks.contains(seat_.rank) ? std::vector(ranks.begin(), ranks.end()) : std::vector<int>();
  }

  // Whether the parts are equal, and lie in `whole` one after another.
  static bool tile(const Regions& parts, const Region& whole, DType dtype) {
    const size_t each = TensorType{dtype, shape_of(whole)}.bytes() / parts.size();
    for (size_t place = 0; place < parts.size(); ++place) {
      const Slice slice(whole, parts[place], dtype);
      if (slice.bytes() != each || slice.contiguous_offset() != place * each) return false;
    }
    return true;
  }

  // A transport's own maximum may drop a NaN, so only sums are left to it.
  bool add_native(size_t index, const Buffer& from, const Buffer& to) {
    const Element& element = route_.elements_[index];
    const BoxingKind kind = boxing_.kind;
    const bool gathers = kind == BoxingKind::kAllGather;
    const bool sums = element.reduces && element.reduction == Reduction::kSum && is_floating(element.dtype);
    if (!uses_collectives_ || !(gathers || sums)) return false;
    const Buffer& parts = gathers ? from : to;
    const Region whole = piece(gathers ? to : from, seat_.rank);
    const size_t bytes = TensorType{element.dtype, shape_of(whole)}.bytes();
    if (bytes < kPackedBelow) return false;
    if (kind != BoxingKind::kAllReduce && !tile(pieces(parts), whole, element.dtype)) return false;
    route_.collectives_.push_back({kind, element.dtype, static_cast<size_t>(product(parts.local_shape(seat_))), index});
    route_.sent_bytes_ += (kind == BoxingKind::kAllReduce ? 2 : 1) * (bytes - bytes / group_.size());
    return true;
  }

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
    if (masked || add_native(index, from, to)) return;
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

  std::vector<Package> lay_out(std::vector<Parcel>& parcels) {
    std::map<int, std::vector<Parcel*>> by_peer;
    for (Parcel& parcel : parcels) {
      if (parcel.shared) by_peer[parcel.peer].push_back(&parcel);
    }
    std::vector<Package> packed;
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
  bool uses_collectives_ = false;
  std::vector<int> group_;  // The ranks along the axis of the collective in hand.
  int place_ = 0;           // This rank's, among them.
};

Route::Route(const std::vector<Buffer>& buffers, const Boxing& boxing, Seat seat, Style style) : lane_(boxing.lane) {
  Builder(*this, buffers, boxing, seat).build(style);
}

std::pair<std::set<int>, std::set<int>> Route::peers() const {
  auto add = [](const std::vector<Parcel>& parcels, std::set<int>& peers) {
    for (const Parcel& parcel : parcels) {
      if (parcel.slice.bytes() > 0) peers.insert(parcel.peer);
    }
  };
  std::pair<std::set<int>, std::set<int>> found;
  for (const Phase& phase : phases_) {
    add(phase.outgoing, found.first);
    add(phase.incoming, found.second);
  }
  return found;
}

Route::Batch Route::begin(int phase, const Memory& memory, Mover& mover) const {
  const Phase& own = phases_.at(phase);
  std::byte* scratch = memory.scratch;
  Batch batch;
  if (phase == 0) batch.collectives = collectives_;
  for (const Package& out : own.packed_out) batch.sends.push_back({out.peer, {scratch + out.offset, out.size}});
  for (const Package& in : own.packed_in) batch.receives.push_back({in.peer, {scratch + in.offset, in.size}});
  for (const Parcel& out : own.outgoing) {
    const std::byte* buffer = own.sends_results ? memory.results[out.conversion] : memory.sources[out.conversion];
    if (out.staged) mover.pack(out.slice, buffer, scratch + out.offset);
    if (!out.shared)
      batch.sends.push_back({out.peer, {(out.staged ? scratch : buffer) + out.offset, out.slice.bytes()}});
  }
  for (const Parcel& in : own.incoming) {
    std::byte* home = in.staged ? scratch : memory.results[in.conversion];
    if (!in.shared) batch.receives.push_back({in.peer, {home + in.offset, in.slice.bytes()}});
  }
  return batch;
}

void Route::end(int phase, const Memory& memory, Mover& mover) const {
  const Phase& own = phases_.at(phase);
  for (const Parcel& in : own.incoming) {
    const bool is_term = elements_[in.conversion].reduces && !own.sends_results;
    if (in.staged && !is_term) mover.unpack(in.slice, memory.scratch + in.offset, memory.results[in.conversion]);
  }
  for (const Merge& merge : own.merges) finish(merge, own, memory, mover);
}

void Route::run_locally(const Memory& memory, Mover& mover) const {
  for (size_t index = 0; index < elements_.size(); ++index) {
    const Element& element = elements_[index];
    mover.fill_neutral({memory.results[index], element.neutral_bytes}, element.dtype, element.reduction);
  }
  end(0, memory, mover);
}

void Route::finish(const Merge& merge, const Phase& phase, const Memory& memory, Mover& mover) const {
  const std::byte* source = memory.sources[merge.conversion];
  std::byte* result = memory.results[merge.conversion];
  const std::optional<size_t> source_offset = merge.source.contiguous_offset();
  const std::optional<size_t> result_offset = merge.result.contiguous_offset();
  if (!source_offset && !merge.staging) return mover.pack(merge.source, source, result + *result_offset);
  if (merge.staging) mover.pack(merge.source, source, memory.scratch + *merge.staging);
  const std::byte* own = merge.staging ? memory.scratch + *merge.staging : source + *source_offset;
  if (merge.terms.empty()) return mover.unpack(merge.result, own, result);

  std::vector<const std::byte*> terms;
  for (const size_t term : merge.terms) terms.push_back(memory.scratch + phase.incoming[term].offset);
  terms.insert(terms.begin() + merge.own_place, own);
  const Element& element = elements_[merge.conversion];
  mover.reduce(terms, {result + *result_offset, merge.result.bytes()}, element.dtype, element.reduction);
}

}  // namespace meshwright
