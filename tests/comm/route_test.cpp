#include "comm/collectives/route.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <numeric>
#include <thread>

#include "autoparallel/cost_model.h"

namespace meshwright {
namespace {

// Ranks as threads. The same routes run over MPI in the tests that launch jobs.
struct Post {
  std::mutex mutex;
  std::condition_variable arrived;
  std::map<std::pair<int, int>, std::deque<std::vector<std::byte>>> boxes;
};

class ThreadTransport : public Transport {
 public:
  ThreadTransport(Post& post, int rank) : post_(post), rank_(rank) {}

  int rank() const override { return rank_; }
  void exchange(const std::vector<Send>& sends, const std::vector<Receive>& receives) override {
    std::unique_lock lock(post_.mutex);
    for (const Send& send : sends) post_.boxes[{rank_, send.peer}].emplace_back(send.bytes.begin(), send.bytes.end());
    post_.arrived.notify_all();
    for (const Receive& receive : receives) {
      auto& box = post_.boxes[{receive.peer, rank_}];
      post_.arrived.wait(lock, [&] { return !box.empty(); });
      ASSERT_EQ(box.front().size(), receive.bytes.size());
      std::ranges::copy(box.front(), receive.bytes.begin());
      box.pop_front();
    }
  }

 private:
  Post& post_;
  int rank_;
};

using Values = std::vector<int64_t>;

// The whole tensor counts from 0. As a partial sum, each later place holds 1 everywhere, and the first the rest.
Values piece(const Buffer& buffer, const Mesh& mesh, int axis, int rank) {
  Values whole(buffer.type.elements());
  std::iota(whole.begin(), whole.end(), 0);
  if (buffer.layout[axis].is_partial()) {
    for (int64_t& value : whole) value = mesh.coordinate(rank, axis) > 0 ? 1 : value - (mesh.axes[axis] - 1);
  }
  const Slice slice(whole_region(buffer.type.shape), piece_of(buffer.type.shape, buffer.layout, mesh, rank),
                    DType::kInt64);
  Values part(slice.bytes() / sizeof(int64_t));
  slice.pack(reinterpret_cast<std::byte*>(whole.data()), reinterpret_cast<std::byte*>(part.data()));
  return part;
}

// By rank and conversion.
std::vector<std::vector<Values>> run_everywhere(const Program& shared, const Boxing& boxing) {
  std::vector<std::vector<Values>> results(shared.mesh.ranks());
  Post post;
  auto run = [&](int rank) {
    Program program = shared;
    program.rank = rank;
    std::deque<Values> held;
    std::vector<const std::byte*> sources;
    std::vector<std::byte*> targets;
    results[rank].reserve(boxing.conversions.size());
    for (const auto& [from, to] : boxing.conversions) {
      held.push_back(piece(program.buffers[from], program.mesh, boxing.axis, rank));
      sources.push_back(reinterpret_cast<std::byte*>(held.back().data()));
      results[rank].emplace_back(product(program.local_shape(to)), -1);
      targets.push_back(reinterpret_cast<std::byte*>(results[rank].back().data()));
    }
    const Route route(program, boxing);
    std::vector<std::byte> scratch(route.scratch_bytes());
    ThreadTransport transport(post, rank);
    route.run(transport, sources, targets, scratch.data());
  };
  std::vector<std::jthread> threads;
  for (int rank = 0; rank < shared.mesh.ranks(); ++rank) threads.emplace_back(run, rank);
  threads.clear();
  return results;
}

// Converts a bucket of one small and one large tensor.
void check(const Mesh& mesh, Layout from, const Sbp& state) {
  const int axis = static_cast<int>(mesh.axes.size()) - 1;
  const int group = mesh.axes[axis];
  const std::optional<BoxingKind> kind = boxing_between(from[axis], state, group);
  if (!kind) return;
  Layout to = from;
  to[axis] = state;
  SCOPED_TRACE(concat(from, " to ", to, " on ", join(mesh.axes, "x")));
  const TensorType small{DType::kInt64, {7, 12, 1, 2}};
  const TensorType large{DType::kInt64, {7, 12, 1, 2000}};
  const Program program{mesh, 0, {{small, from}, {small, to}, {large, from}, {large, to}}};
  std::vector<std::vector<Values>> results = run_everywhere(program, {*kind, axis, {{0, 1}, {2, 3}}});

  for (int conversion = 0; conversion < 2; ++conversion) {
    Buffer expected = program.buffers[2 * conversion + 1];
    if (state.is_partial()) expected.layout[axis] = Sbp::broadcast();
    for (int rank = mesh.ranks() - 1; rank >= 0; --rank) {
      const Values& got = results[rank][conversion];
      if (state.is_partial() && rank % group > 0) {
        Values& total = results[rank - 1][conversion];
        std::ranges::transform(total, got, total.begin(), std::plus());
      } else {
        EXPECT_TRUE(got == piece(expected, mesh, axis, rank)) << "rank " << rank << ", conversion " << conversion;
      }
    }
  }
}

const std::vector<Sbp> kStates = {Sbp::broadcast(),    Sbp::partial(),      Sbp::split(0, 1, 7), Sbp::split(1, 1, 12),
                                  Sbp::split(1, 1, 3), Sbp::split(1, 3, 4), Sbp::split(1, 2, 3), Sbp::split(2, 1, 1)};

TEST(Route, ConvertsBetweenEveryPairOfStates) {
  for (const int ranks : {2, 3, 4}) {
    for (const Sbp& from : kStates) {
      for (const Sbp& to : kStates) check({{ranks}}, {from}, to);
    }
  }
}

TEST(Route, WorksAlongOneAxisOfTwo) {
  for (const Sbp& from : kStates) {
    for (const Sbp& to : kStates) check({{2, 2}}, {Sbp::split(0, 1, 7), from}, to);
  }
}

TEST(Route, ALargeAllReduceSendsEachElementAboutTwice) {
  const TensorType type{DType::kFloat32, {1 << 20}};
  const Program program{{{4}}, 0, {{type, {Sbp::partial()}}, {type, {Sbp::broadcast()}}}};
  EXPECT_EQ(Route(program, {BoxingKind::kAllReduce, 0, {{0, 1}}}).sent_bytes(), 2 * type.bytes() * 3 / 4);
}

}  // namespace
}  // namespace meshwright
