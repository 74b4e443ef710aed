#include "planner/verify.h"

#include <algorithm>
#include <array>
#include <set>

namespace meshwright {
namespace {

using Kind = Sbp::Kind;

// The states before and after each BoxingKind.
constexpr std::array<std::pair<Kind, Kind>, 7> kEnds = {{
    {Kind::kBroadcast, Kind::kSplit},
    {Kind::kBroadcast, Kind::kPartial},
    {Kind::kSplit, Kind::kPartial},
    {Kind::kSplit, Kind::kBroadcast},
    {Kind::kSplit, Kind::kSplit},
    {Kind::kPartial, Kind::kSplit},
    {Kind::kPartial, Kind::kBroadcast},
}};

// All that the ranks of a collective must agree on.
struct Collective {
  BoxingKind kind;
  int axis;
  std::vector<Buffer> buffers;

  bool operator==(const Collective&) const = default;
};

class ProgramChecker {
 public:
  explicit ProgramChecker(const Program& program)
      : program_(program), states_(program.buffers.size()), readers_(program.buffers.size()) {}

  std::vector<Collective> run() && {
    for (const Buffer& buffer : program_.buffers) validate(buffer.layout, buffer.type.shape, program_.mesh);
    for (const Binding& input : program_.inputs) write(input.buffer, State::kReady);
    for (const Instruction& instruction : program_.instructions) {
      std::visit([&](const auto& action) { check(action); }, instruction.action);
      for (const BufferId buffer : instruction.dying) {
        read(buffer);
        expect(readers_[buffer] == 0, "buffer ", buffer, " dies while a collective reads it");
        states_[buffer] = State::kDead;
      }
      ++position_;
    }
    expect(unfinished_.empty(), "a collective is never waited for");
    for (const Binding& output : program_.outputs) read(output.buffer);
    for (const Binding& input : program_.inputs) {
      if (input.kept) read(input.buffer);
    }
    return std::move(collectives_);
  }

 private:
  enum class State : uint8_t { kUnwritten, kInFlight, kReady, kDead };

  template <class... Parts>
  void expect(bool holds, const Parts&... parts) const {
    require(holds, "invalid plan: rank ", program_.rank, ", instruction ", position_, ": ", parts...);
  }

  State& state(BufferId buffer) {
    expect(buffer >= 0 && buffer < std::ssize(states_), "there is no buffer ", buffer);
    return states_[buffer];
  }

  void read(BufferId buffer) {
    expect(state(buffer) != State::kUnwritten, "buffer ", buffer, " is read before it is written");
    expect(state(buffer) != State::kInFlight, "buffer ", buffer, " is read before its collective is waited for");
    expect(state(buffer) != State::kDead, "buffer ", buffer, " is used after it died");
  }

  void write(BufferId buffer, State next) {
    expect(state(buffer) == State::kUnwritten, "buffer ", buffer, " is written twice");
    state(buffer) = next;
  }

  void check(const Compute& compute) {
    for (const BufferId buffer : compute.op.inputs) {
      if (buffer != kNoValue) read(buffer);
    }
    for (const BufferId buffer : compute.op.outputs) {
      if (buffer != kNoValue) write(buffer, State::kReady);
    }
    for (size_t axis = 0; axis < program_.mesh.axes.size(); ++axis) {
      auto has = [&](const std::vector<BufferId>& buffers, Kind kind) {
        auto is = [&](BufferId id) { return id != kNoValue && program_.buffers[id].layout[axis].kind == kind; };
        return std::ranges::any_of(buffers, is);
      };
      const bool ranks_differ = has(compute.op.inputs, Kind::kSplit) || has(compute.op.inputs, Kind::kPartial);
      expect(!ranks_differ || !has(compute.op.outputs, Kind::kBroadcast), compute.op.name,
             " makes a broadcast value from inputs that differ between ranks");
      expect(!has(compute.op.inputs, Kind::kPartial) || !has(compute.op.outputs, Kind::kSplit), compute.op.name,
             " makes a split value from an unreduced one");
    }
  }

  void check(const Boxing& boxing) {
    expect(boxing.axis >= 0 && boxing.axis < std::ssize(program_.mesh.axes), "there is no mesh axis ", boxing.axis);
    const bool queued = communicates(boxing.kind);
    Collective collective{boxing.kind, boxing.axis};
    for (const auto& [from, to] : boxing.conversions) {
      read(from);
      write(to, queued ? State::kInFlight : State::kReady);
      const Buffer& before = program_.buffers[from];
      const Buffer& after = program_.buffers[to];
      Buffer expected = before;
      expected.layout[boxing.axis] = after.layout[boxing.axis];
      const std::pair ends = {before.layout[boxing.axis].kind, after.layout[boxing.axis].kind};
      expect(after == expected && ends == kEnds.at(static_cast<size_t>(boxing.kind)), name_of(boxing.kind),
             " cannot turn ", before.type, ' ', before.layout, " into ", after.type, ' ', after.layout);
      if (!queued) continue;
      ++readers_[from];
      collective.buffers.insert(collective.buffers.end(), {before, after});
    }
    if (!queued) return;
    unfinished_.insert(position_);
    collectives_.push_back(std::move(collective));
  }

  void check(const Wait& wait) {
    expect(unfinished_.erase(wait.instruction) == 1, "instruction ", wait.instruction, " is no running collective");
    for (const auto& [from, to] : std::get<Boxing>(program_.instructions[wait.instruction].action).conversions) {
      --readers_[from];
      states_[to] = State::kReady;
    }
  }

  const Program& program_;
  int position_ = 0;
  std::vector<State> states_;
  std::vector<int> readers_;  // By buffer: running collectives.
  std::set<int> unfinished_;
  std::vector<Collective> collectives_;
};

}  // namespace

void verify(const Plan& plan) {
  require(!plan.empty() && plan[0].mesh.ranks() == std::ssize(plan), "invalid plan: it lacks a program for some rank");
  const std::vector<Collective> first = ProgramChecker(plan[0]).run();
  for (int rank = 1; rank < std::ssize(plan); ++rank) {
    require(plan[rank].rank == rank && plan[rank].mesh == plan[0].mesh, "invalid plan: program ", rank,
            " is for another rank or mesh");
    require(ProgramChecker(plan[rank]).run() == first, "invalid plan: ranks 0 and ", rank,
            " do not issue the same collectives in the same order");
  }
}

}  // namespace meshwright
