#include "planner/lowering/loops.h"

#include <algorithm>
#include <numeric>

#include "ops/definition.h"

namespace meshwright {
namespace {

class LoopFormer {
 public:
  LoopFormer(const Plan& plan, int chunks) : plan_(plan), stage_(plan.stages.at(0)), chunks_(chunks) {}

  // Rearranges a pass that runs once, so that each loop in it is one range. `order` has the old position for each new.
  void take(const Pass& once, std::vector<int>& order, std::vector<Pass>& passes) const {
    auto add_pass = [&](int begin, int end, int chunk) {
      if (begin < end) passes.push_back({begin, end, chunk});
    };
    int done = once.begin;
    for (int first = once.begin; first < once.end; ++first) {
      if (!is_in_loop(first)) continue;
      int first_leave = first;
      while (!leaves(first_leave)) ++first_leave;
      int end = first_leave;
      for (int position = first_leave; position < once.end && (leaves(position) || !is_in_loop(position)); ++position)
        end = leaves(position) ? position + 1 : end;
      auto place = [&](int position) { return is_in_loop(position) ? 1 : position < first_leave ? 0 : 2; };
      const std::span stretch = std::span(order).subspan(first, end - first);
      std::ranges::stable_sort(stretch, {}, place);
      const auto loop = std::ranges::equal_range(stretch, 1, {}, place);
      const int begin = first + static_cast<int>(loop.begin() - stretch.begin());
      add_pass(done, begin, chunks_ - 1);
      done = begin + static_cast<int>(loop.size());
      for (int chunk = 0; chunk < chunks_; ++chunk) add_pass(begin, done, chunk);
      first = end - 1;
    }
    add_pass(done, once.end, chunks_ - 1);
  }

 private:
  bool is_in_loop(int position) const {
    const Instruction& instruction = stage_.instructions.at(position);
    auto is_chunk = [&](BufferId id) { return plan_.buffers[id].micro_batch.has_value(); };
    return std::ranges::any_of(instruction.reads(), is_chunk) || std::ranges::any_of(instruction.writes(), is_chunk);
  }
  bool leaves(int position) const {
    const auto* compute = std::get_if<Compute>(&stage_.instructions.at(position).action);
    return compute != nullptr && has(compute->op, Trait::kAccumulates);
  }

  const Plan& plan_;
  const Stage& stage_;
  int chunks_;
};

}  // namespace

void form_loops(Plan& plan, int chunks) {
  Stage& stage = plan.stages.at(0);
  std::vector<int> order(stage.instructions.size());
  std::iota(order.begin(), order.end(), 0);
  std::vector<Pass> passes;
  const LoopFormer former(plan, chunks);
  for (const Pass& pass : stage.passes) {
    std::ranges::count(stage.passes, pass.begin, &Pass::begin) == 1 ? former.take(pass, order, passes)
                                                                    : passes.push_back(pass);
  }
  std::vector<int> new_positions(order.size());
  std::vector<Instruction> instructions;
  for (const int position : order) {
    new_positions[position] = static_cast<int>(instructions.size());
    instructions.push_back(std::move(stage.instructions[position]));
    if (auto* wait = std::get_if<Wait>(&instructions.back().action))
      wait->instruction = new_positions[wait->instruction];
  }
  stage.instructions = std::move(instructions);
  stage.passes = std::move(passes);
  plan.micro_batches = chunks;
}

}  // namespace meshwright
