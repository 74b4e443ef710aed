#include "ir/formula.h"

#include <algorithm>

#include "ir/ops.h"

namespace meshwright {

std::vector<bool> Formula::uniform_terms() const {
  std::vector<bool> uniform;
  for (const Term& term : terms) {
    const auto operands = std::span(term.operands).first(term.arity());
    uniform.push_back(term.opcode != Opcode::kInput &&
                      std::ranges::all_of(operands, [&](int a) { return uniform[a]; }));
  }
  return uniform;
}

int FormulaBuilder::add(Opcode opcode, int a, int b, int c) {
  formula_.terms.push_back({opcode, {a, b, c}});
  return static_cast<int>(formula_.terms.size() - 1);
}

int FormulaBuilder::number(Arg value) {
  numbers_.push_back(std::move(value));
  return add(Opcode::kNumber, static_cast<int>(numbers_.size() - 1));
}

int FormulaBuilder::read(ValueId value) {
  if (const auto known = terms_.find(value); known != terms_.end()) return known->second;
  inputs_.push_back(value);
  return terms_[value] = add(Opcode::kInput, static_cast<int>(inputs_.size() - 1));
}

// The encoding is the precision, the term of each result after their count, and then four numbers for each term.
Op FormulaBuilder::finish(std::vector<ValueId> outputs) && {
  Ints code = {static_cast<int64_t>(formula_.precision), std::ssize(outputs)};
  for (const ValueId output : outputs) {
    const int term = terms_.at(output);
    const bool bare = formula_.terms[term].arity() == 0;
    code.push_back(bare ? add(Opcode::kRound, term, static_cast<int>(formula_.precision)) : term);
  }
  for (const auto& [opcode, operands] : formula_.terms) {
    code.insert(code.end(), {static_cast<int64_t>(opcode), operands[0], operands[1], operands[2]});
  }
  std::vector<Arg> args = {TensorListArg{static_cast<int>(inputs_.size())}, std::move(code), int64_t{1}};
  std::ranges::move(numbers_, std::back_inserter(args));
  return {ops::kFused, std::move(args), std::move(inputs_), std::move(outputs)};
}

void join_members(Op& fused, const Op& other) {
  std::get<TensorListArg>(fused.args[kFusedInputs]).count += static_cast<int>(other.inputs.size());
  std::get<int64_t>(fused.args[kFusedMembers]) += other.arg<int64_t>(kFusedMembers);
  fused.args.insert(fused.args.end(), other.args.begin() + kFusedNumbers, other.args.end());
  fused.inputs.insert(fused.inputs.end(), other.inputs.begin(), other.inputs.end());
  fused.outputs.insert(fused.outputs.end(), other.outputs.begin(), other.outputs.end());
}

Formula formula_of(const Op& fused) {
  auto expect = [](bool holds) { require(holds, "a fused op's formula is malformed"); };
  const Ints& code = fused.arg<Ints>(kFusedFormula);
  const int64_t members = fused.arg<int64_t>(kFusedMembers);
  expect(code.size() >= 2 && members > 0 && code[1] > 0 && code[1] * members == std::ssize(fused.outputs));
  const int64_t first_term = 2 + code[1];
  expect(first_term < std::ssize(code) && (std::ssize(code) - first_term) % 4 == 0);
  Formula formula{static_cast<DType>(code[0]), {}, {code.begin() + 2, code.begin() + first_term}};
  for (auto next = code.begin() + first_term; next != code.end(); next += 4) {
    expect(next[0] >= 0 && next[0] <= static_cast<int64_t>(Opcode::kSelect));
    const Term term{static_cast<Opcode>(next[0]),
                    {static_cast<int>(next[1]), static_cast<int>(next[2]), static_cast<int>(next[3])}};
    int64_t bound = std::ssize(formula.terms);
    if (term.opcode == Opcode::kInput) bound = std::ssize(fused.inputs) / members;
    if (term.opcode == Opcode::kNumber) bound = (std::ssize(fused.args) - kFusedNumbers) / members;
    for (int operand = 0; operand < std::max(term.arity(), 1); ++operand) {
      expect(term.operands.at(operand) >= 0 && term.operands.at(operand) < bound);
    }
    formula.terms.push_back(term);
  }
  for (const int result : formula.results) {
    expect(result >= 0 && result < std::ssize(formula.terms) && formula.terms[result].arity() > 0);
  }
  return formula;
}

}  // namespace meshwright
