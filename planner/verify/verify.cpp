#include "planner/verify/verify.h"

#include <algorithm>
#include <array>
#include <map>
#include <set>
#include <utility>

#include "ir/channels_last.h"
#include "ops/batched.h"
#include "ops/fused.h"
#include "ops/indexing.h"
#include "ops/matrices.h"
#include "ops/offloading.h"
#include "ops/routing.h"
#include "planner/verify/verify_memory.h"
#include "planner/verify/verify_order.h"

namespace meshwright {
namespace {

using Kind = Sbp::Kind;

// The states before and after each BoxingKind that works along an axis.
constexpr std::array<std::pair<Kind, Kind>, 7> kEnds = {{
    {Kind::kBroadcast, Kind::kSplit},
    {Kind::kBroadcast, Kind::kPartial},
    {Kind::kSplit, Kind::kPartial},
    {Kind::kSplit, Kind::kBroadcast},
    {Kind::kSplit, Kind::kSplit},
    {Kind::kPartial, Kind::kSplit},
    {Kind::kPartial, Kind::kBroadcast},
}};

// Where in a plan the checks have got to.
struct Site {
  const Plan& plan;
  const Stage& stage;
  int position = 0;

  template <class... Parts>
  void expect(bool holds, const Parts&... parts) const {
    if (!holds) fail("invalid plan: ", stage.mesh, ", instruction ", position, ": ", parts...);
  }
  const Buffer& buffer(BufferId id) const {
    expect(id >= 0 && id < std::ssize(plan.buffers), "there is no buffer ", id);
    return plan.buffers[id];
  }
  bool is_here(BufferId id) const { return stage.mesh.contains(buffer(id).mesh.first); }
};

void check_layouts(const Site& at, const Op& op, std::span<const BufferId> inputs, std::span<const BufferId> outputs) {
  const size_t axes = at.stage.mesh.axes.size();
  std::set<int> sole_ranks;
  for (const std::span<const BufferId> buffers : {inputs, outputs}) {
    for (const BufferId id : buffers) {
      if (id != kNoValue && at.buffer(id).type.rank() > 0) sole_ranks.insert(at.buffer(id).sole_rank());
    }
  }
  at.expect(sole_ranks.size() <= 1, op.name, " has operands that lie on different ranks");
  const bool crosses_micro_batches = meshwright::has(op, Trait::kCrossesMicroBatches);
  for (size_t axis = 0; axis < axes + (crosses_micro_batches ? 0 : 1); ++axis) {  // The last is time.
    auto has = [&](std::span<const BufferId> buffers, Kind kind) {
      return std::ranges::count_if(buffers, [&](BufferId id) {
               if (id == kNoValue) return false;
               const Buffer& buffer = at.buffer(id);
               at.expect(buffer.mesh == at.stage.mesh, op.name, " uses buffer ", id, ", which lies on ", buffer.mesh);
               return (axis < axes ? buffer.layout[axis] : buffer.micro_batch.value_or(Sbp())).kind == kind;
             }) > 0;
    };
    const bool differ = has(inputs, Kind::kSplit) || has(inputs, Kind::kPartial);
    at.expect(!has(outputs, Kind::kBroadcast) || !differ, op.name,
              " makes a broadcast value from inputs that differ between ranks");
    at.expect(!has(inputs, Kind::kPartial) || !has(outputs, Kind::kSplit), op.name,
              " makes a split value from an unreduced one");
  }
}

// Rows can travel along one axis only, on which each operand is split by its rows or else by its groups.
void check_routing(const Site& at, const ops::Grouped& view) {
  const Op& op = view.op;
  const Layout& groups = at.buffer(op.inputs.at(ops::Grouped::kGroups)).layout;
  const Layout& held = at.buffer(op.inputs.at(ops::Grouped::kHeld)).layout;
  for (size_t axis = 0; axis < groups.size(); ++axis) {
    if (!groups[axis].is_split() || !held.at(axis).is_split()) continue;
    at.expect(std::ranges::count_if(held, &Sbp::is_split) == 1, op.name, " routes rows to groups that two axes divide");
    auto expect_split = [&](BufferId id, std::optional<int> row_dim) {
      const Sbp& model = row_dim ? groups[axis] : held[axis];
      at.expect(at.buffer(id).layout.at(axis) == Sbp::split(row_dim.value_or(0), model.outer, model.extent), op.name,
                " routes rows, but buffer ", id, " is not split as its ", row_dim ? "rows" : "groups", " are");
    };
    for (size_t input = 0; input < op.inputs.size(); ++input) expect_split(op.inputs[input], view.row_dim(input));
    expect_split(op.outputs.at(0), view.sums_rows() ? std::nullopt : std::optional(0));
  }
}

// The rows lie as their ids do, and each rank has one run of the table's.
void check_routing(const Site& at, const ops::RowAccess& access) {
  if (!ops::routed_axis(at.plan.buffers, access.op)) return;
  const Buffer& table = at.buffer(access.op.inputs.at(ops::RowAccess::kTable));
  const Sbp& ids = at.buffer(access.op.inputs.at(ops::RowAccess::kIds)).layout.at(0);
  const Sbp& held = table.layout.at(0);
  at.expect(table.layout.size() == 1 && held.dim == 0 && held.outer == 1 &&
                same_placement(at.buffer(access.rows()).layout.at(0), ids, table.mesh.ranks()),
            access.op.name, " routes ids, but its operands are not split by their rows");
}

// Either the table alone is offloaded, or all that is more than one number.
void check_offloaded(const Site& at, const Op& op) {
  const bool touches_rows = ops::is<ops::RowAccess>(op);
  bool sound = touches_rows || ops::can_stream(at.plan, op);
  for (size_t input = 0; sound && input < op.inputs.size(); ++input) {
    const Buffer& buffer = at.buffer(op.inputs[input]);
    sound = buffer.offloaded == (touches_rows ? input == 0 : buffer.type.elements() > 1) &&
            (!buffer.offloaded || buffer.strides.empty());
  }
  for (const BufferId id : op.outputs)
    sound = sound && at.buffer(id).offloaded == (!touches_rows || overwrites_first_input(op));
  at.expect(sound, op.name, " cannot work on operands that are offloaded as its are");
}

void check_layouts(const Site& at, const Compute& compute) {
  const Op& op = compute.op;
  if (ops::has_offloaded_operands(at.plan, op)) check_offloaded(at, op);
  if (const auto grouped = ops::as<ops::Grouped>(op)) check_routing(at, *grouped);
  if (const auto access = ops::as<ops::RowAccess>(op)) check_routing(at, *access);
  if (const auto batch = ops::as<ops::Batched>(op)) {
    for (const Op& member : batch->members()) {
      at.expect(ops::Batched::kind_of(at.plan.buffers, member) && !ops::routed_axis(at.plan.buffers, member), op.name,
                " cannot have ", member.name, " with these operands as a member");
      check_layouts(at, member, member.inputs, member.outputs);
    }
    return;
  }
  const std::optional<ops::Fused> fused = ops::as<ops::Fused>(op);
  if (!fused) return check_layouts(at, op, op.inputs, op.outputs);
  for (int64_t member = 0; member < fused->members(); ++member)
    check_layouts(at, op, fused->share(op.inputs, member), fused->share(op.outputs, member));
}

void check_layouts(const Site& at, const Boxing& boxing) {
  for (const auto& [from, to] : boxing.conversions) {
    const Buffer& before = at.buffer(from);
    const Buffer& after = at.buffer(to);
    bool sound = before.type == after.type && before.micro_batch.value_or(Sbp()) == after.micro_batch.value_or(Sbp());
    sound = sound && before.offloaded == (boxing.kind == BoxingKind::kFetch) &&
            after.offloaded == (boxing.kind == BoxingKind::kOffload);
    if (crosses_tiers(boxing.kind)) {
      sound = sound && before.placement() == after.placement();
    } else if (boxing.kind == BoxingKind::kSend) {
      auto terms = [](Layout layout) {
        std::ranges::replace_if(layout, &Sbp::is_split, Sbp::broadcast());
        return std::ranges::any_of(layout, &Sbp::is_partial) ? layout : Layout();
      };
      sound = sound && terms(before.layout) == terms(after.layout) &&
              (terms(after.layout).empty() || before.mesh.axes == after.mesh.axes);
    } else {
      at.expect(boxing.axis >= 0 && boxing.axis < std::ssize(before.layout), "there is no mesh axis ", boxing.axis);
      Layout expected = before.layout;
      const Sbp was = std::exchange(expected[boxing.axis], after.layout.at(boxing.axis));
      auto nests = [&](const Sbp& inner) {
        return inner.is_split() && (inner == was || inner == expected[boxing.axis]);
      };
      sound = sound && before.mesh == after.mesh && after.layout == expected &&
              std::none_of(expected.begin() + boxing.axis + 1, expected.end(), nests) &&
              std::pair(was.kind, expected[boxing.axis].kind) == kEnds.at(static_cast<size_t>(boxing.kind));
    }
    at.expect(sound, name_of(boxing.kind), " cannot turn ", before.type, ' ', before.layout, " into ", after.type, ' ',
              after.layout);
    at.expect(!moves_channels_last(before, after) ||
                  (is_channels_last(before, at.plan.micro_batches) && is_channels_last(after, at.plan.micro_batches)),
              name_of(boxing.kind), " has ends that lie in different orders");
    at.expect(boxing.joins_stages() ? at.is_here(from) != at.is_here(to) : at.is_here(from) && at.is_here(to),
              name_of(boxing.kind), " is in the wrong lane for where its buffers lie");
  }
}

void check_layouts(const Site& at, const Wait& wait) {
  const bool earlier = wait.instruction >= 0 && wait.instruction < at.position;
  at.expect(earlier && std::holds_alternative<Boxing>(at.stage.instructions[wait.instruction].action), "instruction ",
            wait.instruction, " is no running collective");
}

// What all stages share while the plan is played through. Each buffer is touched only by its own stage.
struct World {
  struct Cell {
    enum class Is : uint8_t { kUnwritten, kAccumulating, kInFlight, kReady, kDead };
    Is is = Is::kUnwritten;
    uint8_t lane = 0;
    int16_t readers = 0;  // Running collectives.
  };

  std::vector<size_t> first_cell;  // By buffer.
  std::vector<Cell> cells;
  std::map<std::pair<int, int>, const Boxing*> sent;  // By lane and micro-batch, until it is received.
  std::set<std::pair<int, int>> expected;             // The receives that have been begun.
};
using Is = World::Cell::Is;

class Checker {
 public:
  Checker(const Plan& plan, const Stage& stage, World& world)
      : at_{plan, stage}, cursor_(stage, plan.micro_batches), world_(world) {
    for (const Binding& input : plan.inputs) {
      if (at_.is_here(input.buffer)) write(input.buffer, Is::kReady);
    }
  }

  bool done() const { return cursor_.done(); }

  bool play() {
    bool moved = false;
    for (; !cursor_.done(); cursor_.advance(), moved = true) {
      at_.position = cursor_.position();
      micro_batch_ = cursor_.micro_batch();
      if (!std::visit([&](const auto& action) { return run(action); }, cursor_.instruction().action)) break;
      for (const BufferId buffer : cursor_.instruction().dying) {
        if (!at_.buffer(buffer).micro_batch && micro_batch_ < at_.plan.micro_batches - 1) continue;
        read(buffer);
        at_.expect(cell(buffer).readers == 0, "buffer ", buffer, " dies while a collective reads it");
        cell(buffer).is = Is::kDead;
      }
    }
    return moved;
  }

  void finish() {
    at_.expect(running_.empty(), "a collective is never waited for");
    for (const auto* bindings : {&at_.plan.inputs, &at_.plan.outputs}) {
      for (const Binding& binding : *bindings) {
        at_.expect(!at_.buffer(binding.buffer).micro_batch, "buffer ", binding.buffer, " outlives its micro-batch");
        if (binding.kept && at_.is_here(binding.buffer)) read(binding.buffer);
      }
    }
  }

 private:
  World::Cell& cell(BufferId buffer) {
    return world_.cells[world_.first_cell[buffer] + (at_.plan.buffers[buffer].micro_batch ? micro_batch_ : 0)];
  }
  std::pair<int, int> key(int number, const Boxing& boxing) const {
    return {number, at_.buffer(boxing.conversions.at(0).to).micro_batch ? micro_batch_ : 0};
  }

  void read(BufferId buffer) {
    const Is is = cell(buffer).is;
    at_.expect(is != Is::kUnwritten, "buffer ", buffer, " is read before it is written");
    at_.expect(is != Is::kAccumulating, "buffer ", buffer, " is read before its last micro-batch");
    at_.expect(is != Is::kInFlight, "buffer ", buffer, " is read before its collective is waited for");
    at_.expect(is != Is::kDead, "buffer ", buffer, " is used after it died");
  }

  void write(BufferId buffer, Is next) {
    at_.expect(cell(buffer).is == Is::kUnwritten, "buffer ", buffer, " is written twice");
    cell(buffer).is = next;
  }

  bool run(const Compute& compute) {
    for (const BufferId buffer : compute.op.inputs) {
      if (buffer != kNoValue) read(buffer);
    }
    for (const BufferId buffer : compute.op.outputs) {
      if (buffer == kNoValue) continue;
      const bool accumulates = has(compute.op, Trait::kAccumulates);
      if (accumulates) {
        at_.expect(accumulated_[buffer]++ == micro_batch_, "buffer ", buffer, " is accumulated out of order");
        if (micro_batch_ > 0) cell(buffer).is = Is::kUnwritten;
      }
      write(buffer, accumulates && micro_batch_ < at_.plan.micro_batches - 1 ? Is::kAccumulating : Is::kReady);
    }
    return true;
  }

  bool run(const Boxing& boxing) {
    const bool queued = communicates(boxing.kind);
    const bool sends_away = !at_.is_here(boxing.conversions.at(0).to);
    // A send may end only once its receive has begun.
    const bool waits = sends_away && boxing.window > 0 && micro_batch_ >= boxing.window;
    if (waits && !world_.expected.contains({boxing.lane, micro_batch_ - boxing.window})) return false;
    if (boxing.joins_stages() && !sends_away) world_.expected.insert(key(boxing.lane, boxing));
    for (const auto& [from, to] : boxing.conversions) {
      if (at_.is_here(from)) {
        const bool follows = queued && !sends_away && cell(from).is == Is::kInFlight && cell(from).lane == boxing.lane;
        if (!follows) read(from);
        if (queued && !sends_away) ++cell(from).readers;
      }
      if (sends_away) continue;
      write(to, queued ? Is::kInFlight : Is::kReady);
      cell(to).lane = static_cast<uint8_t>(std::min(boxing.lane, Boxing::kFirstSendLane));
    }
    if (sends_away)
      at_.expect(world_.sent.emplace(key(boxing.lane, boxing), &boxing).second, "lane ", boxing.lane,
                 " has two senders");
    if (queued && !sends_away) running_.insert(key(at_.position, boxing));
    return true;
  }

  bool run(const Wait& wait) {
    const auto& boxing = std::get<Boxing>(at_.stage.instructions[wait.instruction].action);
    if (!at_.is_here(boxing.conversions.at(0).to)) return world_.expected.contains(key(boxing.lane, boxing));
    if (!running_.contains(key(wait.instruction, boxing))) return true;
    if (boxing.joins_stages()) {
      const auto sent = world_.sent.extract(key(boxing.lane, boxing));
      if (!sent) return false;
      Boxing theirs = *sent.mapped();
      theirs.scratch_block = boxing.scratch_block;
      at_.expect(theirs == boxing, "the two ends of lane ", boxing.lane, " disagree");
    }
    running_.erase(key(wait.instruction, boxing));
    for (const auto& [from, to] : boxing.conversions) {
      if (!boxing.joins_stages()) --cell(from).readers;
      cell(to).is = Is::kReady;
    }
    return true;
  }

  Site at_;
  Cursor cursor_;
  World& world_;
  int micro_batch_ = 0;
  std::set<std::pair<int, int>> running_;  // By position and micro-batch.
  std::map<BufferId, int> accumulated_;
};

}  // namespace

void verify_layouts(const Plan& plan) {
  for (const Buffer& buffer : plan.buffers) validate(buffer.layout, buffer.type.shape, buffer.mesh);
  for (const Stage& stage : plan.stages) {
    for (Site at{plan, stage}; at.position < std::ssize(stage.instructions); ++at.position) {
      std::visit([&](const auto& action) { check_layouts(at, action); }, stage.instructions[at.position].action);
    }
  }
}

void verify(const Plan& plan) {
  verify_layouts(plan);
  World world;
  for (const Buffer& buffer : plan.buffers) {
    world.first_cell.push_back(world.cells.size());
    world.cells.resize(world.cells.size() + (buffer.micro_batch ? plan.micro_batches : 1));
  }
  std::vector<Checker> checkers;
  int next_rank = 0;
  for (const Stage& stage : plan.stages) {
    require(std::exchange(next_rank, next_rank + stage.mesh.ranks()) == stage.mesh.first,
            "invalid plan: its stages do not tile the ranks");
    checkers.emplace_back(plan, stage, world);
  }
  while (!std::ranges::all_of(checkers, &Checker::done)) {
    bool moved = false;
    for (Checker& checker : checkers) moved = checker.play() || moved;
    require(moved, "invalid plan: its stages wait for each other");
  }
  for (Checker& checker : checkers) checker.finish();
  require(world.sent.empty(), "invalid plan: a send is never received");
  if (plan.stages.size() > 1) verify_order(plan);
  // A plan without blocks leaves its memory to the kernels.
  for (const Stage& stage : plan.stages) {
    if (!stage.blocks.empty()) verify_memory(plan, stage);
  }
}

}  // namespace meshwright
