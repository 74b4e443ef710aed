#include "comm/collectives/route.h"

#include <algorithm>
#include <utility>

#include "comm/collectives/reduce.h"

namespace meshwright {
namespace {

// Below this, a copy costs less than a message of its own.
constexpr size_t kPackedBelow = size_t{64} << 10;
constexpr size_t kAlignment = 16;

}  // namespace

class Route::Builder {
 public:
  Builder(Route& route, const Program& program, const Boxing& boxing)
      : route_(route), program_(program), boxing_(boxing) {
    const Mesh& mesh = program.mesh;
    const int stride = Mesh{{mesh.axes.begin() + boxing.axis + 1, mesh.axes.end()}}.ranks();
    place_ = mesh.coordinate(program.rank, boxing.axis);
    for (int place = 0; place < mesh.axes[boxing.axis]; ++place) {
      group_.push_back(program.rank + (place - place_) * stride);
    }
    route.phases_.resize(2);
    route.phases_[1].sends_results = true;
  }

  void build() {
    for (size_t index = 0; index < boxing_.conversions.size(); ++index) add(index);
    for (Phase& phase : route_.phases_) {
      phase.packed_out = lay_out(phase.outgoing);
      phase.packed_in = lay_out(phase.incoming);
      for (const Parcel& parcel : phase.outgoing) route_.sent_bytes_ += parcel.slice.bytes();
    }
  }

 private:
  using Regions = std::vector<Region>;  // By place in the group.

  Regions pieces(const Buffer& buffer) const {
    Regions regions;
    for (const int rank : group_) regions.push_back(piece_of(buffer.type.shape, buffer.layout, program_.mesh, rank));
    return regions;
  }

  void add(size_t index) {
    const Buffer& from = program_.buffers[boxing_.conversions[index].from];
    const Buffer& to = program_.buffers[boxing_.conversions[index].to];
    const Sbp& before = from.layout[boxing_.axis];
    const Sbp& after = to.layout[boxing_.axis];
    const TensorType result{to.type.dtype, program_.local_shape(boxing_.conversions[index].to)};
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
      route_.phases_[1].outgoing.push_back(parcel(index, place, flat, shares[place_]));
      route_.phases_[1].incoming.push_back(parcel(index, place, flat, shares[place]));
    }
  }

  Parcel parcel(size_t index, int place, const Region& piece, const Region& part) const {
    Parcel made{index, group_[place], Slice(piece, part, route_.elements_[index].dtype)};
    const std::optional<size_t> offset = made.slice.contiguous_offset();
    made.shared = made.slice.bytes() < kPackedBelow;  // Both ends must agree on this, so it rests on the size alone.
    made.staged = made.shared || !offset;
    made.offset = offset.value_or(0);
    return made;
  }

  // Each place has `held`, and ends with `wanted`. This rank's result buffer stores `stored`.
  void move(Phase& phase, size_t index, const Regions& held, const Regions& wanted, const Region& stored,
            bool reduces) {
    const DType dtype = route_.elements_[index].dtype;
    const Region own = intersect(held[place_], wanted[place_]);
    Merge merge{index, Slice(held[place_], own, dtype), Slice(stored, own, dtype)};
    merge.own_place = place_;
    const bool direct = merge.source.contiguous_offset() || (!reduces && merge.result.contiguous_offset());
    if (!direct) merge.staging = reserve(merge.source.bytes());
    for (int place = 0; place < std::ssize(group_); ++place) {
      if (place == place_ || !communicates(boxing_.kind)) continue;
      phase.outgoing.push_back(parcel(index, place, held[place_], intersect(held[place_], wanted[place])));
      phase.incoming.push_back(parcel(index, place, stored, intersect(held[place], wanted[place_])));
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
    std::vector<Stretch> packed;
    for (const int peer : group_) {
      const size_t start = route_.scratch_bytes_;
      for (Parcel& parcel : parcels) {
        if (parcel.peer == peer && parcel.shared) parcel.offset = reserve(parcel.slice.bytes());
      }
      if (route_.scratch_bytes_ > start) packed.push_back({peer, start, route_.scratch_bytes_ - start});
    }
    for (Parcel& parcel : parcels) {
      if (parcel.staged && !parcel.shared) parcel.offset = reserve(parcel.slice.bytes());
    }
    return packed;
  }

  Route& route_;
  const Program& program_;
  const Boxing& boxing_;
  std::vector<int> group_;  // The ranks along the axis.
  int place_ = 0;           // This rank's, among them.
};

Route::Route(const Program& program, const Boxing& boxing) { Builder(*this, program, boxing).build(); }

void Route::run(Transport& transport, std::span<const std::byte* const> sources, std::span<std::byte* const> results,
                std::byte* scratch) const {
  for (size_t index = 0; index < elements_.size(); ++index) {
    fill_neutral({results[index], elements_[index].neutral_bytes}, elements_[index].dtype, elements_[index].reduction);
  }
  for (const Phase& phase : phases_) {
    std::vector<Send> sends;
    std::vector<Receive> receives;
    for (const Stretch& packed : phase.packed_out)
      sends.push_back({packed.peer, {scratch + packed.offset, packed.size}});
    for (const Stretch& packed : phase.packed_in) {
      receives.push_back({packed.peer, {scratch + packed.offset, packed.size}});
    }
    for (const Parcel& out : phase.outgoing) {
      const std::byte* buffer = phase.sends_results ? results[out.conversion] : sources[out.conversion];
      if (out.staged) out.slice.pack(buffer, scratch + out.offset);
      if (!out.shared) sends.push_back({out.peer, {(out.staged ? scratch : buffer) + out.offset, out.slice.bytes()}});
    }
    for (const Parcel& in : phase.incoming) {
      std::byte* home = in.staged ? scratch : results[in.conversion];
      if (!in.shared) receives.push_back({in.peer, {home + in.offset, in.slice.bytes()}});
    }
    if (!sends.empty() || !receives.empty()) transport.exchange(sends, receives);

    for (const Parcel& in : phase.incoming) {
      const bool is_term = elements_[in.conversion].reduces && !phase.sends_results;
      if (in.staged && !is_term) in.slice.unpack(scratch + in.offset, results[in.conversion]);
    }
    for (const Merge& merge : phase.merges) {
      finish(merge, phase, sources[merge.conversion], results[merge.conversion], scratch);
    }
  }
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
