#include "comm/collectives/route.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <deque>
#include <map>
#include <numeric>
#include <random>

#include "autoparallel/analysis/signature.h"
#include "comm/collectives/reduce.h"
#include "planner/choosing/lower.h"
#include "planner/memory/scratch.h"
#include "planner/verify/verify.h"

namespace meshwright {
namespace {

// All ranks in one thread. The same routes run over MPI in the tests that launch jobs.
using Boxes = std::map<std::pair<int, int>, std::deque<std::vector<std::byte>>>;

class Post {
 public:
  Post(Boxes& boxes, int rank) : boxes_(boxes), rank_(rank) {}

  void begin(const Route::Batch& batch, const std::vector<int>& group) {
    for (const Route::Collective& call : batch.collectives) {
      for (const std::byte* part = call.source; const int peer : group) {
        boxes_[{~rank_, peer}].emplace_back(part, part + call.bytes);
        if (call.kind == BoxingKind::kReduceScatter) part += call.bytes;
      }
    }
    collectives_ = batch.collectives;
    group_ = group;
    for (const Send& send : batch.sends) boxes_[{rank_, send.peer}].emplace_back(send.bytes.begin(), send.bytes.end());
    receives_ = batch.receives;
  }
  void collect() {
    for (const Route::Collective& call : collectives_) {
      std::deque<std::vector<std::byte>> parts;
      std::vector<const std::byte*> terms;
      for (const int peer : group_) {
        auto& box = boxes_[{~peer, rank_}];
        ASSERT_TRUE(!box.empty() && box.front().size() == call.bytes);
        if (call.kind == BoxingKind::kAllGather)
          std::ranges::copy(box.front(), call.result + terms.size() * call.bytes);
        terms.push_back(parts.emplace_back(std::move(box.front())).data());
        box.pop_front();
      }
      if (call.kind != BoxingKind::kAllGather) reduce(terms, {call.result, call.bytes}, call.dtype, Reduction::kSum);
    }
    for (const Receive& receive : std::exchange(receives_, {})) {
      auto& box = boxes_[{receive.peer, rank_}];
      ASSERT_TRUE(!box.empty() && box.front().size() == receive.bytes.size());
      std::ranges::copy(box.front(), receive.bytes.begin());
      box.pop_front();
    }
  }

 private:
  Boxes& boxes_;
  int rank_;
  std::vector<Receive> receives_;
  std::vector<Route::Collective> collectives_;
  std::vector<int> group_;
};

using Values = std::vector<double>;
using Pieces = std::map<std::pair<BufferId, int>, Values>;  // By buffer and rank.

std::byte* bytes_of(Values& values) { return reinterpret_cast<std::byte*>(values.data()); }

// The rank that holds the first of the terms of which `rank` holds one.
int first_term(const Buffer& buffer, int rank) {
  int first = rank;
  for (size_t axis = 0; axis < buffer.layout.size(); ++axis) {
    if (buffer.layout[axis].is_partial()) first -= buffer.mesh.coordinate(rank, axis) * buffer.mesh.stride(axis);
  }
  return first;
}

// The whole tensor counts from 0.
Values whole_piece(const Buffer& buffer, int rank) {
  Values whole(buffer.type.elements());
  std::iota(whole.begin(), whole.end(), 0);
  Values part(product(buffer.local_shape({rank})));
  Slice(whole_region(buffer.type.shape), buffer.piece({rank}), DType::kFloat64).pack(bytes_of(whole), bytes_of(part));
  return part;
}

void run_everywhere(const Plan& plan, const Boxing& boxing, Route::Style style, Pieces& pieces) {
  Boxes boxes;
  HostMover mover;
  std::vector<Route> routes;
  std::vector<Route::Memory> memories;
  std::deque<std::vector<std::byte>> scratches;
  std::deque<Post> posts;
  for (int rank = 0; rank < plan.stages[0].mesh.ranks(); ++rank) {
    const Route& route = routes.emplace_back(plan.buffers, boxing, Seat{rank}, style);
    EXPECT_LE(route.scratch_bytes(), boxing.scratch_block < 0 ? 0 : plan.stages[0].blocks[boxing.scratch_block].bytes);
    const bool needs_messages = boxing.kind == BoxingKind::kSend || boxing.kind == BoxingKind::kAllToAll;
    EXPECT_TRUE(style == Route::Style::kExchanges || needs_messages || !route.has_messages());
    Route::Memory& memory = memories.emplace_back();
    memory.scratch = scratches.emplace_back(route.scratch_bytes()).data();
    for (const auto& [from, to] : boxing.conversions) {
      if (plan.buffers[to].mesh.contains(rank))
        pieces[{to, rank}].assign(product(plan.buffers[to].local_shape({rank})), -1);
      memory.sources.push_back(bytes_of(pieces[{from, rank}]));
      memory.results.push_back(bytes_of(pieces[{to, rank}]));
    }
    posts.emplace_back(boxes, rank);
    if (!communicates(boxing.kind)) route.run_locally(memory, mover);
  }
  for (int phase = 0; phase < Route::kPhases && communicates(boxing.kind); ++phase) {
    for (size_t rank = 0; rank < routes.size(); ++rank)
      posts[rank].begin(routes[rank].begin(phase, memories[rank], mover), routes[rank].group());
    for (Post& post : posts) post.collect();
    for (size_t rank = 0; rank < routes.size(); ++rank) routes[rank].end(phase, memories[rank], mover);
  }
  for (const auto& entry : boxes) EXPECT_TRUE(entry.second.empty());
}

// Moves one small and one large tensor together. Each later term of a partial sum is 1 everywhere.
void check(const Placement& from, const Placement& to, Route::Style style) {
  SCOPED_TRACE(
      concat(from.layout, " on ", join(from.mesh.axes, "x"), " to ", to.layout, " on ", join(to.mesh.axes, "x")));
  const int ranks = std::max(from.mesh.first + from.mesh.ranks(), to.mesh.first + to.mesh.ranks());
  const Plan plan =
      lower_moves({{{DType::kFloat64, {7, 12, 1, 2}}, from, to}, {{DType::kFloat64, {7, 12, 1, 800}}, from, to}}, ranks,
                  style == Route::Style::kCollectives)
          .plan;
  verify(plan);
  Pieces pieces;
  for (const Binding& input : plan.inputs) {
    const Buffer& buffer = plan.buffers[input.buffer];
    for (int rank = buffer.mesh.first; buffer.mesh.contains(rank); ++rank) {
      Values& own = pieces[{input.buffer, rank}] = whole_piece(buffer, rank);
      if (first_term(buffer, rank) == rank) continue;
      std::ranges::fill(own, 1);
      for (double& value : pieces[{input.buffer, first_term(buffer, rank)}]) --value;
    }
  }
  for (const Instruction& instruction : plan.stages[0].instructions) {
    if (const auto* boxing = std::get_if<Boxing>(&instruction.action)) run_everywhere(plan, *boxing, style, pieces);
  }
  for (const Binding& output : plan.outputs) {
    const Buffer expected{plan.buffers[output.buffer].type, to.layout, to.mesh};
    for (int rank = to.mesh.first + to.mesh.ranks() - 1; rank >= to.mesh.first; --rank) {
      const Values& got = pieces[{output.buffer, rank}];
      Values& total = pieces[{output.buffer, first_term(expected, rank)}];
      if (&got == &total) {
        EXPECT_TRUE(got == whole_piece(expected, rank)) << "rank " << rank;
      } else {
        std::ranges::transform(total, got, total.begin(), std::plus());
      }
    }
  }
}

void check(const Placement& from, const Placement& to) {
  for (const Route::Style style : {Route::Style::kExchanges, Route::Style::kCollectives}) check(from, to, style);
}

const std::vector<Sbp> kStates = {Sbp::broadcast(),    Sbp::partial(),      Sbp::split(0, 1, 7), Sbp::split(1, 1, 12),
                                  Sbp::split(1, 1, 3), Sbp::split(1, 3, 4), Sbp::split(1, 2, 3), Sbp::split(2, 1, 1)};

TEST(Route, ConvertsBetweenEveryPairOfStates) {
  for (const int ranks : {2, 3, 4}) {
    for (const Sbp& from : kStates) {
      for (const Sbp& to : kStates) check({{{ranks}}, {from}}, {{{ranks}}, {to}});
    }
  }
}

Placement draw(const Mesh& mesh, std::mt19937& random) {
  Layout layout;
  while (layout.size() < mesh.axes.size()) {
    const Sbp state = kStates[random() % (random() % 2 == 0 ? 3 : kStates.size())];
    if (std::ranges::all_of(layout, [&](const Sbp& other) { return compatible(state, other); }))
      layout.push_back(state);
  }
  return {mesh, layout};
}

TEST(Route, ConvertsBetweenAnyLayoutsOfSeveralAxes) {
  std::mt19937 random(1);
  for (const Mesh& mesh : {Mesh{{2, 2}}, Mesh{{3, 2}, 1}, Mesh{{2, 2, 2}}}) {
    for (int round = 0; round < 300; ++round) {
      const Placement from = draw(mesh, random);
      check(from, draw(mesh, random));
    }
  }
}

TEST(Route, MovesBetweenAnySetsOfRanks) {
  std::mt19937 random(2);
  const std::vector<Mesh> meshes = {{{1}, 2}, {{3}}, {{3}, 3}, {{2, 2}}, {{2, 2}, 4}, {{2, 3}, 1}, {{2, 2, 2}}};
  for (int round = 0; round < 500; ++round) {
    const Placement from = draw(meshes[random() % meshes.size()], random);
    check(from, draw(meshes[random() % meshes.size()], random));
  }
}

TEST(Route, MaximaNeedNoMessagesWhereThereAreCollectives) {
  for (const int64_t elements : {1, 1 << 20}) {
    const TensorType type{DType::kFloat32, {elements}};
    const Plan plan{.buffers = {{type, {Sbp::partial(Reduction::kMax)}, {{8}}}, {type, {Sbp::broadcast()}, {{8}}}}};
    const Boxing boxing{BoxingKind::kAllReduce, 0, {{0, 1}}};
    const Route route(plan.buffers, boxing, {}, Route::Style::kCollectives);
    EXPECT_TRUE(route.has_collectives() && !route.has_messages());
    EXPECT_LE(route.scratch_bytes(), boxing_scratch_bytes(plan, boxing, true));
  }
}

TEST(Route, ALargeAllReduceSendsEachElementAboutTwice) {
  const TensorType type{DType::kFloat32, {1 << 20}};
  const std::vector<Buffer> buffers = {{type, {Sbp::partial()}, {{4}}}, {type, {Sbp::broadcast()}, {{4}}}};
  EXPECT_EQ(Route(buffers, {BoxingKind::kAllReduce, 0, {{0, 1}}}, {}).sent_bytes(), 2 * type.bytes() * 3 / 4);
}

}  // namespace
}  // namespace meshwright
