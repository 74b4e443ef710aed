#include "client/dispatch/stored.h"

#include <algorithm>

#include "comm/control/message_parts.h"
#include "comm/files/parts.h"

namespace meshwright {

namespace {

// For each dimension, the first index and the one after the last. A test with these is far quicker than with regions.
using Bounds = std::vector<std::pair<int64_t, int64_t>>;

void widen(Bounds& bounds, const Region& region) {
  bounds.resize(region.size(), {INT64_MAX, 0});
  if (std::ranges::any_of(region, &std::vector<Run>::empty)) return;
  for (size_t dim = 0; dim < region.size(); ++dim) {
    bounds[dim] = {std::min(bounds[dim].first, region[dim].front().start),
                   std::max(bounds[dim].second, region[dim].back().end())};
  }
}

bool overlap(const Bounds& a, const Bounds& b) {
  return std::ranges::equal(a, b,
                            [](auto one, auto other) { return one.first < other.second && other.first < one.second; });
}

}  // namespace

bool Stored::may_be_read_in_place(DType wanted) const {
  constexpr int64_t kLeastBytes = int64_t{8} << 20;
  return parts.size() == 1 && parts[0].file && is_read_only && type.dtype == wanted && type.rank() == 2 &&
         type.bytes() >= kLeastBytes;
}

const Stored::Copy& Stored::copy_for(const Part& part, const Roster& roster, size_t node) const {
  const auto own = std::ranges::find(part.copies, roster.ids[node], &Copy::node);
  if (own != part.copies.end()) return *own;
  std::vector<Endpoint> gone;
  for (size_t index = 0; index < part.copies.size(); ++index) {
    const Copy& copy = part.copies[(index + node) % part.copies.size()];
    if (roster.find(copy.node)) return copy;
    gone.push_back(part.copies[index].endpoint);
  }
  fail("a part of ", what, " lay only on ", join(gone, " and "));
}

// Along the dimension in which it was stored divided, each rank reads from the fewest parts.
Placement spread_over(int ranks, const Stored& stored) {
  const Shape& shape = stored.type.shape;
  Placement placement{{{ranks}}, {Sbp::broadcast()}};
  if (ranks == 1 || stored.type.elements() <= 1) return placement;
  const Shape first = shape_of(stored.parts.at(0).region);
  auto merit = [&](int dim) { return std::pair(std::min<int64_t>(shape[dim], ranks), first[dim] < shape[dim]); };
  int best = 0;
  for (int dim = 1; dim < stored.type.rank(); ++dim) best = merit(dim) > merit(best) ? dim : best;
  placement.layout[0] = Sbp::split(best, 1, shape[best]);
  return placement;
}

void FillOrders::add(Handle handle, const Holdings::Held& value, const Stored& stored) {
  const auto& [mesh, layout] = value.placement;
  std::map<size_t, Bounds> wanted;
  for (int rank = mesh.first; mesh.contains(rank); ++rank)
    widen(wanted[roster_.node_of(rank)], piece_of(value.type.shape, layout, mesh, rank));
  std::vector<Bounds> offered;
  for (const Stored::Part& part : stored.parts) widen(offered.emplace_back(), part.region);
  for (const auto& [node, bounds] : wanted) {
    auto filling = std::make_unique<wire::FillingT>();
    filling->handle = handle;
    filling->type = wire_field(value.type);
    filling->placement = wire_field(value.placement);
    filling->weight = value.weight;
    filling->in_place = stored.may_be_read_in_place(value.type.dtype);
    filling->stored = static_cast<uint8_t>(stored.type.dtype);
    filling->reduction = static_cast<uint8_t>(stored.reduction);
    for (size_t index = 0; index < offered.size(); ++index) {
      if (overlap(bounds, offered[index]))
        filling->parts.push_back(std::make_unique<wire::PartT>(describe(stored, stored.parts[index], node)));
    }
    orders_[node].values.push_back(std::move(filling));
  }
}

int FillOrders::source_for(const UserFile* file, const Stored::Copy& copy, size_t node) {
  auto& sources = orders_[node].sources;
  const auto [known, is_new] = sources_.try_emplace({node, file, copy.node, copy.name}, sources.size());
  if (is_new) {
    wire::SourceT& source = *sources.emplace_back(std::make_unique<wire::SourceT>());
    if (file != nullptr) source.file = std::make_unique<wire::FileIdentityT>(file->identity());
    source.name = copy.name;
    if (file == nullptr && copy.node != roster_.ids[node]) source.node = concat(copy.endpoint);
  }
  return known->second;
}

wire::PartT FillOrders::describe(const Stored& stored, const Stored::Part& part, size_t node) {
  const Stored::Copy none{.offset = part.offset};
  const Stored::Copy& copy = part.file ? none : stored.copy_for(part, roster_, node);
  wire::PartT flat;
  flat.source = source_for(part.file.get(), copy, node);
  flat.offset = copy.offset;
  flat.region = flatten(part.region);
  flat.term = part.term;
  if (!copy.changes.name.empty()) {
    flat.recipe_bytes = copy.changes.recipe_bytes;
    flat.changed_rows = copy.changes.rows;
    flat.changes_source = source_for(nullptr, {copy.node, copy.endpoint, copy.changes.name}, node);
    flat.changes_offset = copy.changes.offset;
  }
  return flat;
}

}  // namespace meshwright
