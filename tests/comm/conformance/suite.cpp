#include "tests/comm/conformance/suite.h"

#include <algorithm>
#include <cstring>

#include "ir/elements.h"

namespace meshwright {
namespace {

struct Crossing {
  BoxingKind kind;
  Buffer from;
  Buffer to;
  int axis = 0;
  int lane = 0;
  bool with_nans = false;
};

std::vector<DType> all_types() {
  std::vector<DType> types;
  for (int number = 0; number <= UINT8_MAX; ++number) {
    const auto dtype = static_cast<DType>(number);
    if (is_known(dtype) && !lacks_format(dtype)) types.push_back(dtype);  // The others only ever move as bytes.
  }
  return types;
}

// Small and whole, so that every type holds the sums exactly, in whatever order they are made.
double term_at(const Crossing& crossing, int term, size_t index) {
  const uint64_t mixed = (index + 1) * 0x9e3779b97f4a7c15 * (2 * term + 1) >> 40;
  const DType dtype = crossing.from.type.dtype;
  if (crossing.with_nans && mixed % 7 == 0) return NAN;
  if (dtype == DType::kBool) return mixed % 3 == 0 ? 1 : 0;
  return static_cast<double>(mixed % 16) - (dtype == DType::kUInt8 ? 0 : 8);
}

// The rank's piece of the buffer, combined from the terms in `terms`.
Bytes piece_of(const Crossing& crossing, const Buffer& buffer, int rank, Run terms) {
  const Reduction reduction = crossing.from.layout[crossing.axis].reduction;
  Bytes whole(buffer.type.bytes());
  with_format(buffer.type.dtype, [&]<class Format>(Format) {
    auto* stored = reinterpret_cast<typename Format::Stored*>(whole.data());
    for (size_t index = 0; index < whole.size() / sizeof *stored; ++index) {
      double value = term_at(crossing, static_cast<int>(terms.start), index);
      for (auto term = static_cast<int>(terms.start + 1); term < terms.end(); ++term) {
        const double next = term_at(crossing, term, index);
        const double extreme = reduction == Reduction::kMax ? std::max(value, next) : std::min(value, next);
        value = reduction == Reduction::kSum ? value + next : (std::isnan(next) ? next : extreme);
      }
      stored[index] = Format::store(static_cast<decltype(Format::load({}))>(value));
    }
  });
  const Slice slice(whole_region(buffer.type.shape), buffer.piece({rank}), buffer.type.dtype);
  Bytes piece(slice.bytes());
  slice.pack(whole.data(), piece.data());
  return piece;
}

bool same_numbers(const Bytes& a, const Bytes& b, DType dtype) {
  bool same = a == b;
  if (same) return true;
  with_format(dtype, [&]<class Format>(Format) {
    using Stored = typename Format::Stored;
    auto numbers = [](const Bytes& bytes) {
      return std::span(reinterpret_cast<const Stored*>(bytes.data()), bytes.size() / sizeof(Stored));
    };
    same = std::ranges::equal(numbers(a), numbers(b), [](Stored x, Stored y) {
      return Format::load(x) == Format::load(y) || (std::isnan(Format::load(x)) && std::isnan(Format::load(y)));
    });
  });
  return same;
}

// Each kind of collective along one axis, on [rows, columns]. The mesh's other axis splits a dimension in front.
std::vector<Crossing> collectives(const Mesh& mesh, int axis, DType dtype, int64_t rows, int64_t columns) {
  const int64_t others = mesh.ranks() / mesh.axes[axis];
  auto lying = [&](Sbp state) {
    Buffer buffer{{dtype, {others, rows, columns}}, Layout(mesh.axes.size(), Sbp::split(0, 1, others)), mesh};
    buffer.layout[axis] = state;
    return buffer;
  };
  const Buffer whole = lying(Sbp::broadcast());
  const Buffer by_rows = lying(Sbp::split(1, 1, rows));
  const Buffer by_columns = columns == 0 ? by_rows : lying(Sbp::split(2, 1, columns));
  std::vector<Crossing> crossings = {{BoxingKind::kAllGather, by_rows, whole, axis},
                                     {BoxingKind::kAllGather, by_columns, whole, axis},
                                     {BoxingKind::kAllToAll, by_rows, by_columns, axis},
                                     {BoxingKind::kReduceScatter, lying(Sbp::partial()), by_columns, axis}};
  for (const Reduction reduction : {Reduction::kSum, Reduction::kMax, Reduction::kMin}) {
    if (reduction != Reduction::kSum && is_complex(dtype)) continue;
    crossings.push_back({BoxingKind::kAllReduce, lying(Sbp::partial(reduction)), whole, axis});
    crossings.push_back({BoxingKind::kReduceScatter, lying(Sbp::partial(reduction)), by_rows, axis});
  }
  return crossings;
}

Crossing send(const Mesh& from, const Mesh& to, int64_t rows, int64_t columns, int lane) {
  const TensorType type{DType::kInt16, {rows, columns}};
  return {BoxingKind::kSend, {type, {Sbp::split(0, 1, rows)}, from}, {type, {Sbp::split(1, 1, columns)}, to}, 0, lane};
}

class Conformance {
 public:
  Conformance(Member& member, Rendezvous& rendezvous)
      : member_(member), rendezvous_(rendezvous), rank_(rendezvous.rank()), ranks_(rendezvous.ranks()) {}

  void every_collective_and_type() {
    for (const DType dtype : all_types()) {
      run(collectives(all(), 0, dtype, 2 * int64_t{ranks_}, 3));
      run(collectives(all(), 0, dtype, ranks_, Boxing::kPackedBelow / ranks_ / item_size(dtype) + 8));
    }
  }

  void empty_and_uneven_shares() {
    for (const auto& [rows, columns] :
         {std::pair(3, 0), {1, 1}, {ranks_ + 1, 7}, {1, 70'001}, {2 * ranks_ - 1, 20'011}})
      run(collectives(all(), 0, DType::kFloat32, rows, columns));
  }

  void large_messages() {
    const std::vector<Crossing> crossings = collectives(all(), 0, DType::kFloat32, 12, 200'003);
    run({crossings[0], crossings[2], crossings[4], crossings[5]});
  }

  void nan_wins() {
    for (const DType dtype : {DType::kBFloat16, DType::kFloat32}) {
      std::vector<Crossing> crossings = collectives(all(), 0, dtype, ranks_, 33'000);
      for (Crossing& crossing : crossings) crossing.with_nans = true;
      run(crossings);
    }
  }

  void sub_groups() {
    const int half = std::max(ranks_ / 2, 1);
    for (const int64_t columns : {5, 20'000}) {
      for (const int axis : {0, 1}) run(collectives({{ranks_ / half, half}}, axis, DType::kFloat32, 4, columns));
      if (ranks_ > 1) run(collectives({{ranks_ - 1}, 1}, 0, DType::kFloat32, 6, columns));
    }
  }

  void sends_between_groups() {
    const Mesh front{{(ranks_ + 1) / 2}};
    const Mesh back{{ranks_ - ranks_ / 2}, ranks_ / 2};
    for (const int64_t columns : {1, 9, 50'000}) {
      run({send(front, back, 5, columns, Boxing::kFirstSendLane),
           send(back, all(), 1, columns, Boxing::kFirstSendLane)});
    }
  }

  // Each end begins the lanes in the order in which the other does not.
  void lanes_begun_in_opposite_orders() {
    const Mesh first{{1}};
    const Mesh last{{1}, ranks_ - 1};
    std::vector<Crossing> crossings;
    for (int lane = 0; lane < 4; ++lane) {
      crossings.push_back(send(lane < 2 ? first : last, lane < 2 ? last : first, 3, lane % 2 == 0 ? 2 : 90'000,
                               Boxing::kFirstSendLane + lane));
    }
    if (rank_ > 0) std::ranges::reverse(crossings);
    run(crossings);
  }

  void a_lost_peer_is_an_error() {
    const std::vector<Crossing> crossings = {collectives(all(), 0, DType::kFloat32, ranks_, 50'000)[4]};
    run(crossings);
    const Routes routes = connect(crossings);
    rendezvous_.share({});
    if (rank_ == ranks_ - 1) return;
    try {
      carry(crossings, routes);
    } catch (const Error&) {
      return;
    }
    fail("an all-reduce succeeded without rank ", ranks_ - 1);
  }

 private:
  using Routes = std::vector<std::shared_ptr<const Route>>;

  Mesh all() const { return {{ranks_}}; }

  Routes connect(const std::vector<Crossing>& crossings) {
    Routes routes;
    for (const Crossing& crossing : crossings) {
      routes.push_back(std::make_shared<const Route>(std::vector{crossing.from, crossing.to},
                                                     Boxing{crossing.kind, crossing.axis, {{0, 1}}, crossing.lane},
                                                     Seat{rank_}, member_.queues().style()));
    }
    member_.queues().connect(routes);
    return routes;
  }

  // All are under way at once. Gives the results.
  std::vector<Bytes> carry(const std::vector<Crossing>& crossings, const Routes& routes) {
    std::vector<std::pair<Queues::Receipt, std::shared_ptr<std::byte>>> running;
    std::vector<int> sends;
    for (const Crossing& crossing : crossings) {
      if (crossing.lane >= Boxing::kFirstSendLane) sends.push_back(crossing.lane);
    }
    std::ranges::sort(sends);
    member_.queues().expect_sends(sends);
    auto result_bytes = [&](const Buffer& to) {
      return to.mesh.contains(rank_) ? product(to.local_shape({rank_})) * item_size(to.type.dtype) : 0;
    };
    for (size_t index = 0; index < crossings.size(); ++index) {
      const Crossing& crossing = crossings[index];
      const bool holds = crossing.from.mesh.contains(rank_);
      const int term = holds && crossing.from.layout[crossing.axis].is_partial()
                           ? crossing.from.mesh.coordinate(rank_, crossing.axis)
                           : 0;
      const auto memory = std::make_shared<std::array<std::shared_ptr<std::byte>, 3>>();
      *memory = {member_.upload(holds ? piece_of(crossing, crossing.from, rank_, {term, 1}) : Bytes()),
                 member_.upload(Bytes(result_bytes(crossing.to), std::byte{0x5a})),
                 member_.upload(Bytes(routes[index]->scratch_bytes()))};
      const auto [source, result, scratch] = *memory;
      running.emplace_back(
          member_.queues().submit({routes[index], {{source.get()}, {result.get()}, scratch.get()}, memory},
                                  index % 2 == 0),
          result);
    }
    std::vector<Bytes> results;
    for (const auto& [receipt, result] : running) {
      member_.queues().wait(receipt);
      results.push_back(member_.download(result.get(), result_bytes(crossings[results.size()].to)));
    }
    return results;
  }

  void run(const std::vector<Crossing>& crossings) {
    const std::vector<Bytes> results = carry(crossings, connect(crossings));
    for (size_t index = 0; index < crossings.size(); ++index) {
      const Crossing& crossing = crossings[index];
      if (!crossing.to.mesh.contains(rank_)) continue;
      const int terms = crossing.from.layout[crossing.axis].is_partial() ? crossing.from.mesh.axes[crossing.axis] : 1;
      require(same_numbers(results[index], piece_of(crossing, crossing.to, rank_, {0, terms}), crossing.to.type.dtype),
              "a wrong result for ", crossing.from.type, " from ", crossing.from.layout, " on ", crossing.from.mesh,
              " to ", crossing.to.layout, " on ", crossing.to.mesh);
    }
  }

  Member& member_;
  Rendezvous& rendezvous_;
  int rank_;
  int ranks_;
};

}  // namespace

void run_conformance(Member& member, Rendezvous& rendezvous, std::ostream& log) {
  using Case = std::pair<const char*, void (Conformance::*)()>;
  Conformance suite(member, rendezvous);
  for (const auto& [name, body] : {Case("every collective and type", &Conformance::every_collective_and_type),
                                   {"empty and uneven shares", &Conformance::empty_and_uneven_shares},
                                   {"large messages", &Conformance::large_messages},
                                   {"NaN wins", &Conformance::nan_wins},
                                   {"sub-groups", &Conformance::sub_groups},
                                   {"sends between groups", &Conformance::sends_between_groups},
                                   {"lanes", &Conformance::lanes_begun_in_opposite_orders},
                                   {"a lost peer", &Conformance::a_lost_peer_is_an_error}}) {
    try {
      (suite.*body)();
    } catch (const std::exception& error) {
      fail("rank ", rendezvous.rank(), " failed at '", name, "': ", error.what());
    }
    if (rendezvous.rank() == 0) log << "passed: " << name << std::endl;
  }
}

}  // namespace meshwright
