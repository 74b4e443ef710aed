#include "kernels/cuda/formula_source.h"

#include "base/error.h"
#include "kernels/cuda/launching.h"

namespace meshwright {
namespace {

// Every GPU takes 4 KiB of arguments.
constexpr int64_t kMostWords = 512;

std::string rounded(const std::string& value, DType dtype) {
  if (item_size(dtype) != 2) return value;
  return concat(format_name(dtype), "::load(", format_name(dtype), "::store(", value, "))");
}

std::string spell(const Term& term, bool uniform_exponent, int64_t first_number) {
  auto name = [&](int operand) { return concat('t', term.operands.at(operand)); };
  auto call = [&](const char* function) {
    return concat(function, '(', name(0), term.arity() > 1 ? ", " + name(1) : "", ')');
  };
  auto infix = [&](const char* sign) { return concat(name(0), ' ', sign, ' ', name(1)); };
  switch (term.opcode) {
    case Opcode::kInput:
      return concat("in", term.operands[0], "[lane]");
    case Opcode::kNumber:
      return concat("number<Real>(words + ", first_number + term.operands[0], ')');
    case Opcode::kRound:
      return rounded(name(0), static_cast<DType>(term.operands[1]));
    case Opcode::kNegate:
      return call("-");
    case Opcode::kAbs:
      return call("fabs");
    case Opcode::kSqrt:
      return call("sqrt");
    case Opcode::kExp:
      return call("exp");
    case Opcode::kLog:
      return call("log");
    case Opcode::kTanh:
      return call("tanh");
    case Opcode::kErf:
      return call("erf");
    case Opcode::kAdd:
      return infix("+");
    case Opcode::kSubtract:
      return infix("-");
    case Opcode::kMultiply:
      return infix("*");
    case Opcode::kDivide:
      return infix("/");
    case Opcode::kPower:
      return call(uniform_exponent ? "power" : "any_power");
    case Opcode::kMaximum:
      return call("greater_of");
    case Opcode::kMinimum:
      return call("lesser_of");
    case Opcode::kLess:
      return infix("<");
    case Opcode::kLessOrEqual:
      return infix("<=");
    case Opcode::kEqual:
      return infix("==");
    case Opcode::kMultiplyAdd:
      return concat("fma(", name(0), ", ", name(1), ", ", name(2), ')');
    case Opcode::kSelect:
      return concat(name(0), " != 0 ? ", name(1), " : ", name(2));
  }
  fail("there is no such term");
}

}  // namespace

FormulaSource write_formula(const Formula& formula, const FormulaVariant& variant) {
  int64_t words = 2 + variant.dims;
  auto transfer = [&](const char* verb, FormulaVariant::Operand operand, const std::string& lanes) {
    const int64_t first = words;
    words += operand.access == FormulaVariant::Access::kDense ? 1 : 1 + variant.dims;
    return concat("    cursor.", verb, '<', format_name(operand.dtype), ", Access(", static_cast<int>(operand.access),
                  ")>(words + ", first, ", ", lanes, ");\n");
  };
  std::string loads;
  std::string stores;
  for (size_t index = 0; index < variant.inputs.size(); ++index) {
    loads += concat("    Real in", index, "[kWidth];\n", transfer("load", variant.inputs[index], concat("in", index)));
  }
  for (size_t index = 0; index < variant.outputs.size(); ++index) {
    loads += concat("    Real out", index, "[kWidth];\n");
    stores += transfer("store", variant.outputs[index], concat("out", index));
  }

  std::string terms;
  const std::vector<bool> uniform = formula.uniform_terms();
  for (size_t index = 0; index < formula.terms.size(); ++index) {
    const Term& term = formula.terms[index];
    terms += concat("      const Real t", index, " = ",
                    spell(term, term.arity() > 1 && uniform[term.operands[1]], words), ";\n");
  }
  const size_t kept = variant.outputs.size();
  for (size_t index = 0; index < formula.results.size(); ++index) {
    const std::string home =
        index < kept ? concat("out", index, "[lane] =") : concat("sums[", index - kept, "][lane] +=");
    terms += concat("      ", home, " t", formula.results[index], ";\n");
  }

  const auto sums = static_cast<int64_t>(formula.results.size() - kept);
  words += variant.numbers + (sums > 0 ? variant.dims + 1 + sums : 0);
  const int64_t members = variant.many_members ? std::max<int64_t>(kMostWords / words, 1) : 1;
  const std::array kernels = {"map", "sum_columns", "sum_rows"};
  return {concat("#include \"kernels/cuda/formula.cuh\"\nstruct Body {\n  using Real = ",
                 formula.precision == DType::kFloat64 ? "double" : "float", ";\n  using Index = ",
                 index_name(variant.wide_index ? INT64_MAX : 0), ";\n  static constexpr int kDims = ", variant.dims,
                 ", kWidth = ", variant.width, ", kSums = ", sums, ", kWords = ", words, ", kMembers = ", members,
                 ";\n  static MESHWRIGHT_ANYWHERE void run(const int64_t* words, Index first, int count, "
                 "Real (*sums)[kWidth]) {\n    const Cursor<Index, kDims, kWidth> cursor{words, first, count};\n",
                 loads, "#pragma unroll\n    for (int lane = 0; lane < kWidth; ++lane) {\n", terms, "    }\n", stores,
                 "  }\n};\nMESHWRIGHT_KERNEL(", words * members, ") { ", kernels.at(static_cast<size_t>(variant.sums)),
                 "<Body>(words.at); }\n"),
          words, members};
}

}  // namespace meshwright
