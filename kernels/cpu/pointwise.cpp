// Turns a formula into loops, and gives their results slots.
#include "kernels/cpu/pointwise.h"

#include <algorithm>

#include "kernels/cpu/routines.h"

namespace meshwright {
namespace {

using Loop = Pointwise::Loop;

std::span<int> terms_in(Loop& loop) { return std::span(loop.term.operands).first(loop.arity()); }

// Each loop's result is still its term.
std::vector<Loop> list_loops(const Formula& formula, const std::vector<bool>& uniform) {
  std::vector<int> uses(formula.terms.size());
  std::vector<Loop> loops;
  for (const int result : formula.results) ++uses[result];
  for (const Term& term : formula.terms) {
    for (const int operand : terms_in(loops.emplace_back(Loop{term, {}, static_cast<int>(loops.size())})))
      ++uses[operand];
  }
  for (Loop& loop : loops) {
    const Opcode opcode = loop.term.opcode;
    if (opcode != Opcode::kAdd && opcode != Opcode::kSubtract) continue;
    const int second = loop.term.operands[1];
    const Term& product = formula.terms[second];
    if (product.opcode != Opcode::kMultiply || uses[second] != 1 || uniform[second]) continue;
    loop.product = opcode == Opcode::kAdd ? Loop::Product::kAdded : Loop::Product::kSubtracted;
    loop.term.operands = {loop.term.operands[0], product.operands[0], product.operands[1]};
    uses[second] = 0;
  }
  std::erase_if(loops, [&](const Loop& loop) { return uses[loop.result] == 0; });
  return loops;
}

}  // namespace

Pointwise::Pointwise(const Formula& formula) : precision_(formula.precision) {
  const std::vector<bool> uniform = formula.uniform_terms();
  std::vector<Loop> loops = list_loops(formula, uniform);

  // Backwards, a term takes a tile at its last use and frees it where it is made.
  std::vector<int> slots(formula.terms.size(), -1);
  std::vector<int> free_tiles;
  auto take_tile = [&](int term) {
    if (uniform[term] || slots[term] >= 0) return;
    if (free_tiles.empty()) free_tiles.push_back(program_.tiles++);
    slots[term] = free_tiles.back();
    free_tiles.pop_back();
  };
  std::ranges::for_each(formula.results, take_tile);
  for (auto loop = loops.rbegin(); loop != loops.rend(); ++loop) {
    take_tile(loop->result);
    if (!uniform[loop->result]) free_tiles.push_back(slots[loop->result]);
    std::ranges::for_each(terms_in(*loop), take_tile);
  }

  program_.slots = program_.tiles;
  for (Loop& loop : loops) {
    const bool once = uniform[loop.result];
    if (once) slots[loop.result] = program_.slots++;
    for (int& operand : terms_in(loop)) operand = slots[operand];
    loop.result = slots[loop.result];
    (once ? program_.once : program_.each_tile).push_back(loop);
  }
  for (const int result : formula.results) program_.results.push_back(slots[result]);
  if (precision_ == DType::kFloat32) routines_ = &Routines::of(program_);
}

void Pointwise::run(const Walk& operands, int64_t begin, int64_t end) const {
  if (routines_ == nullptr || !routines_->run(operands, begin, end)) interpret(operands, begin, end);
}

}  // namespace meshwright
