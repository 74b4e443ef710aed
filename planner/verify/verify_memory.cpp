#include "planner/verify/verify_memory.h"

#include <algorithm>
#include <map>
#include <set>

#include "ops/batched.h"
#include "ops/fused.h"
#include "ops/layouts.h"

namespace meshwright {
namespace {

class MemoryChecker {
 public:
  MemoryChecker(const Plan& plan, const Stage& stage, int rank)
      : plan_(plan), stage_(stage), rank_(rank), at_(stage, plan.micro_batches) {}

  void run() {
    for (int index = 0; index < std::ssize(plan_.inputs); ++index) {
      const BufferId id = plan_.inputs[index].buffer;
      if (!is_here(id)) continue;
      expect(block(plan_.buffers[id].block).input == index, "input ", index, " does not lie in its own memory");
      claim(id);
    }
    for (; !at_.done(); at_.advance()) {
      std::visit([&](const auto& action) { play(action); }, at_.instruction().action);
      for (const BufferId id : at_.instruction().dying) {
        if (is_here(id) && dies(id)) let_go(homes_.extract(instance(id)).mapped());
      }
    }
    std::map<Address, BufferId> leaving;
    for (const auto* bindings : {&plan_.inputs, &plan_.outputs}) {
      for (const Binding& binding : *bindings) {
        if (!binding.kept || !is_here(binding.buffer) || plan_.buffers[binding.buffer].type.elements() == 0) continue;
        expect(leaving.emplace(homes_.at({binding.buffer, 0}), binding.buffer).second, "buffer ", binding.buffer,
               " shares its memory with another value that outlives the run");
      }
    }
  }

 private:
  // The input or -1 for the arena, and the offset. What has no size has no input and no offset.
  using Address = std::pair<int, int64_t>;
  static constexpr Address kNowhere = {-2, 0};
  struct Claim {
    int64_t end = 0;
    int holders = 0;
  };

  template <class... Parts>
  void expect(bool holds, const Parts&... parts) const {
    if (!holds) fail("invalid plan: ", stage_.mesh, ", instruction ", at_.position(), ": ", parts...);
  }
  bool is_here(BufferId id) const {
    if (id == kNoValue) return false;
    const Buffer& buffer = plan_.buffers[id];
    return stage_.mesh.contains(buffer.mesh.first) && !buffer.offloaded &&
           (buffer.sole_rank() < 0 || buffer.sole_rank() == rank_);
  }
  int micro_batch() const { return at_.done() ? 0 : at_.micro_batch(); }
  std::pair<BufferId, int> instance(BufferId id) const {
    return {id, plan_.buffers[id].micro_batch ? micro_batch() : 0};
  }
  bool dies(BufferId id) const {
    return std::ranges::count(at_.instruction().dying, id) > 0 &&
           (plan_.buffers[id].micro_batch || micro_batch() == plan_.micro_batches - 1);
  }
  const Block& block(int number) const {
    expect(number >= 0 && number < std::ssize(stage_.blocks), "there is no block ", number);
    return stage_.blocks[number];
  }

  Address address_of(const Block& home, int64_t bytes, int micro_batch) const {
    const int64_t offset = home.offset_in(micro_batch);
    const int64_t room =
        home.input < 0 ? stage_.arena_bytes : plan_.buffers[plan_.inputs.at(home.input).buffer].largest_bytes(1);
    expect(bytes <= home.bytes && offset >= 0 && offset + bytes <= room && offset % Block::kAlignment == 0,
           "a block does not hold its ", bytes, " bytes");
    return bytes == 0 ? kNowhere : Address(home.input, offset);
  }

  Address take(Address address, int64_t bytes) {
    const auto next = claims_.lower_bound(address);
    const bool runs_into = next != claims_.end() && next->first < Address(address.first, address.second + bytes);
    const bool lies_in = next != claims_.begin() && std::prev(next)->first.first == address.first &&
                         std::prev(next)->second.end > address.second;
    expect(!runs_into && !lies_in, "it writes to memory that is still in use");
    claims_[address].end = address.second + bytes;
    return share(address);
  }
  Address share(Address address) {
    ++claims_[address].holders;
    return address;
  }
  void let_go(Address address) {
    if (--claims_.at(address).holders == 0) claims_.erase(address);
  }

  // `overwritable` are the operands that the instruction has read by the time that it writes the same element.
  void claim(BufferId id, std::span<const BufferId> overwritable = {}) {
    const int64_t bytes = plan_.buffers[id].largest_bytes(plan_.micro_batches);
    const Address address = address_of(block(plan_.buffers[id].block), bytes, instance(id).second);
    const bool overwrites = std::ranges::any_of(overwritable, [&](BufferId old) {
      return is_here(old) && dies(old) && homes_.at(instance(old)) == address && claims_.at(address).holders == 1 &&
             claims_.at(address).end == address.second + bytes &&
             plan_.buffers[old].type.shape == plan_.buffers[id].type.shape;
    });
    homes_[instance(id)] = overwrites ? share(address) : take(address, bytes);
  }

  void check_growth(const Op& op) {
    const Block& home = block(plan_.buffers[op.inputs.at(0)].block);
    const bool is_free = home.input >= 0 && plan_.inputs[home.input].buffer == op.inputs[0] &&
                         !plan_.inputs[home.input].kept && grown_.insert(home.input).second;
    expect(is_free && plan_.buffers[op.outputs.at(0)].largest_bytes(1) <= home.bytes, "buffer ", op.inputs[0],
           " has no room to grow");
  }

  void play(const Compute& compute) {
    const Op& op = compute.op;
    if (ops::is<ops::Append>(op)) check_growth(op);
    if (compute.view && !is_here(op.outputs.at(0))) return;
    if (compute.view) return void(homes_[instance(op.outputs.at(0))] = share(homes_.at(instance(op.inputs.at(0)))));
    if (has(op, Trait::kAccumulates) && micro_batch() > 0) return;
    if (const auto batch = ops::as<ops::Batched>(op); batch && batch->kind() == ops::Batched::Kind::kAdd) {
      for (const Op& member : batch->members()) {
        if (is_here(member.outputs.at(0))) claim(member.outputs[0], std::span(member.inputs).first(1));
      }
      return;
    }
    const bool writes_first = overwrites_first_input(op);
    const size_t overwritable =
        ops::is<ops::Fused>(op) ? op.inputs.size() : std::min<size_t>(op.inputs.size(), writes_first ? 1 : 0);
    for (const BufferId id : op.outputs) {
      if (is_here(id)) claim(id, std::span(op.inputs).first(overwritable));
    }
  }

  void play(const Boxing& boxing) {
    if (boxing.window > 0 && is_here(boxing.conversions[0].from)) finish(at_.position(), micro_batch() - boxing.window);
    const int own_micro_batch = instance(boxing.conversions[0].to).second;
    std::vector<Address>& used = running_[{at_.position(), own_micro_batch}];
    for (const auto& [from, to] : boxing.conversions) {
      if (is_here(from)) used.push_back(share(homes_.at(instance(from))));
      if (is_here(to)) claim(to);
    }
    if (boxing.scratch_block >= 0) {
      const Block& scratch = block(boxing.scratch_block);
      used.push_back(take(address_of(scratch, scratch.bytes, own_micro_batch), scratch.bytes));
    }
    if (!communicates(boxing.kind)) finish(at_.position(), own_micro_batch);
  }

  void play(const Wait& wait) {
    finish(wait.instruction,
           instance(std::get<Boxing>(stage_.instructions[wait.instruction].action).conversions[0].to).second);
  }

  void finish(int position, int own_micro_batch) {
    if (auto used = running_.extract({position, own_micro_batch})) {
      for (const Address& address : used.mapped()) let_go(address);
    }
  }

  const Plan& plan_;
  const Stage& stage_;
  int rank_;
  Cursor at_;
  std::map<Address, Claim> claims_;
  std::set<int> grown_;                                          // Inputs.
  std::map<std::pair<BufferId, int>, Address> homes_;            // By buffer and micro-batch.
  std::map<std::pair<int, int>, std::vector<Address>> running_;  // By position and micro-batch.
};

}  // namespace

// One rank stands for all that hold no buffer by themselves.
void verify_memory(const Plan& plan, const Stage& stage) {
  std::set<int> ranks = {stage.mesh.first};
  for (const Buffer& buffer : plan.buffers) {
    if (stage.mesh.contains(buffer.sole_rank())) ranks.insert(buffer.sole_rank());
  }
  for (const int rank : ranks) MemoryChecker(plan, stage, rank).run();
}

}  // namespace meshwright
