#include "comm/collectives/route.h"

#include <algorithm>
#include <map>
#include <utility>

#include <set>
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

  Region piece(const Buffer& buffer, int rank) const {
    return buffer.piece({rank, seat_.micro_batch, seat_.micro_batches});
  }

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

  // Whether the parts are equal, and lie one after another.
  static bool tile(const std::vector<Slice>& parts) {
    const size_t each = parts[0].bytes();
    for (size_t place = 0; place < parts.size(); ++place) {
      if (parts[place].bytes() != each || parts[place].contiguous_offset() != place * each) return false;
    }
    return true;
  }

  // A transport's own maximum may drop a NaN, so only sums are left to it.
  bool add_native(size_t index, const Buffer& from, const Buffer& to) {
    const Element& element = route_.elements_[index];
    const BoxingKind kind = boxing_.kind;
    const bool gathers = kind == BoxingKind::kAllGather;
    if (!uses_collectives_ || group_.size() == 1 || !(gathers || element.reduces)) return false;
    const Region whole = piece(gathers ? to : from, seat_.rank);
    const Regions parts = kind == BoxingKind::kAllReduce ? Regions{whole} : pieces(gathers ? from : to);
    std::vector<Slice> slices;
    for (const Region& part : parts) slices.emplace_back(whole, part, element.dtype);
    const size_t largest = std::ranges::max_element(slices, {}, &Slice::bytes)->bytes();
    if (largest == 0) return true;
    const bool can_reduce = gathers || (element.reduction == Reduction::kSum && is_floating(element.dtype));
    const size_t own = kind == BoxingKind::kAllReduce ? 0 : place_;
    const size_t slot = aligned(largest);
    const size_t all = slot * slices.size();
    const size_t peers = group_.size() - 1;
    if (!can_reduce && all * group_.size() > Boxing::kMostGatheredTerms) return false;
    Native& native = route_.natives_.emplace_back(Native{index, {kind, element.dtype, largest}});
    if (can_reduce && tile(slices)) {
      route_.sent_bytes_ += kind == BoxingKind::kAllReduce ? 2 * (largest - largest / group_.size()) : peers * largest;
      return true;
    }
    const size_t start = reserve(can_reduce ? all : all * group_.size());
    const std::pair own_slot(Slice(parts[own], parts[own], element.dtype), start + own * slot);
    auto slots_from = [&](size_t first) {
      std::vector<std::pair<Slice, size_t>> slots;
      for (const Slice& slice : slices) slots.emplace_back(slice, first + slots.size() * slot);
      return slots;
    };
    native.collective.bytes = slot;
    if (gathers) {
      native.packed = {own_slot};
      native.unpacked = slots_from(native.result = start);
      native.source = own_slot.second;
    } else if (can_reduce) {
      native.packed = slots_from(native.source = start);
      native.unpacked = {own_slot};
      native.result = own_slot.second;
    } else {
      native.collective = {BoxingKind::kAllGather, element.dtype, all};
      native.packed = slots_from(native.source = start + place_ * all);
      native.result = start;
      for (size_t place = 0; place < group_.size(); ++place) native.terms.push_back(own_slot.second + place * all);
      native.term_bytes = slices[own].bytes();
    }
    route_.sent_bytes_ += peers * native.collective.bytes;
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

  static size_t aligned(size_t bytes) { return (bytes + kAlignment - 1) / kAlignment * kAlignment; }

  size_t reserve(size_t bytes) { return std::exchange(route_.scratch_bytes_, route_.scratch_bytes_ + aligned(bytes)); }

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

Route::Route(int lane, const std::vector<Message>& outgoing, const std::vector<Message>& incoming) : lane_(lane) {
  auto add = [&](const std::vector<Message>& messages, std::vector<Parcel>& parcels) {
    for (const auto& [buffer, peer, bytes] : messages) {
      if (bytes.length == 0) continue;
      const Region all = whole_region({bytes.length});
      parcels.push_back({buffer, peer, Slice(all, all, DType::kUInt8), false, false, static_cast<size_t>(bytes.start)});
      elements_.resize(std::max(elements_.size(), buffer + 1), {DType::kUInt8});
    }
  };
  add(outgoing, phases_[0].outgoing);
  add(incoming, phases_[0].incoming);
  for (const Parcel& parcel : phases_[0].outgoing) sent_bytes_ += parcel.slice.bytes();
}

bool Route::has_messages() const {
  return std::ranges::any_of(phases_,
                             [](const Phase& phase) { return !phase.outgoing.empty() || !phase.incoming.empty(); });
}

Route::Batch Route::begin(int phase, const Memory& memory, Mover& mover) const {
  const Phase& own = phases_.at(phase);
  std::byte* scratch = memory.scratch;
  Batch batch;
  for (const Native& native : std::span(natives_).first(phase == 0 ? natives_.size() : 0)) {
    Collective& call = batch.collectives.emplace_back(native.collective);
    const std::byte* source = memory.sources[native.conversion];
    for (const auto& [slice, offset] : native.packed) mover.pack(slice, source, scratch + offset);
    call.source = native.packed.empty() ? source : scratch + native.source;
    call.result = native.packed.empty() ? memory.results[native.conversion] : scratch + native.result;
  }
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
  for (const Native& native : std::span(natives_).first(phase == 0 ? natives_.size() : 0)) {
    std::byte* result = memory.results[native.conversion];
    for (const auto& [slice, offset] : native.unpacked) mover.unpack(slice, memory.scratch + offset, result);
    std::vector<const std::byte*> terms;
    for (const size_t offset : native.terms) terms.push_back(memory.scratch + offset);
    const Element& element = elements_[native.conversion];
    if (!terms.empty()) mover.reduce(terms, {result, native.term_bytes}, element.dtype, element.reduction);
  }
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
