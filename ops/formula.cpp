#include "ops/formula.h"

#include <algorithm>

#include "ir/elements.h"
#include "ops/formula_args.h"
#include "ops/fused.h"

namespace meshwright {
namespace {

const PointwiseFormula* find_formula(const Op& op) {
  const PointwiseFormula& formula = definition_of(op).formula;
  if (formula.spell == nullptr || op.outputs.size() != 1) return nullptr;
  return formula.args == op.args.size() || formula.args == PointwiseFormula::kAnyCount ? &formula : nullptr;
}

}  // namespace

bool is_pointwise(const Op& op) { return find_formula(op) != nullptr; }

std::optional<DType> formula_precision(const Op& op, const DTypeOf& dtype_of) {
  const PointwiseFormula* entry = find_formula(op);
  if (entry == nullptr || op.outputs[0] == kNoValue) return std::nullopt;
  auto all_inputs = [&](auto holds) {
    return std::ranges::all_of(op.inputs, [&](ValueId value) { return value == kNoValue || holds(dtype_of(value)); });
  };
  DType real = dtype_of(op.outputs[0]);
  bool suits = is_floating(real) && all_inputs(std::not_fn(is_complex)) && all_inputs(std::not_fn(lacks_format));
  if (entry->kind == PointwiseFormula::kLogic) {
    suits = real == DType::kBool && all_inputs([](DType dtype) { return dtype == DType::kBool; });
  } else if (entry->kind == PointwiseFormula::kComparison) {
    real = dtype_of(op.inputs.at(0));
    suits = is_floating(real) && all_inputs([&](DType dtype) { return dtype == real; });
  }
  if (!suits) return std::nullopt;
  return real == DType::kFloat64 ? real : DType::kFloat32;
}

void FormulaBuilder::append(const Op& op) {
  FormulaArgs args(*this, op);
  const int term = find_formula(op)->spell(args).rounded(dtype_of_(op.outputs[0])).term;
  terms_[op.outputs[0]] = term;
}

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
  return {ops::Fused::kPlain, std::move(args), std::move(inputs_), std::move(outputs)};
}

Formula formula_of(const Op& fused) {
  auto expect = [](bool holds) { require(holds, "a fused op's formula is malformed"); };
  const Ints& code = ops::Fused{{fused}}.code();
  const int64_t members = ops::Fused{{fused}}.members();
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
    if (term.opcode == Opcode::kNumber) bound = (std::ssize(fused.args) - ops::Fused::kNumbers) / members;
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
