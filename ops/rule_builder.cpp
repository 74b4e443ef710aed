#include "ops/rule_builder.h"

#include <algorithm>
#include <cctype>
#include <numeric>

namespace meshwright {
namespace {

using Tokens = std::vector<std::string_view>;

std::vector<Tokens> parse_terms(std::string_view spec) {
  std::vector<Tokens> terms(1);
  for (size_t at = 0; at < spec.size(); ++at) {
    if (spec[at] == '-') continue;
    if (spec[at] == ',' || spec[at] == '>') {
      if (at > 1 || spec[at] == ',') terms.emplace_back();
    } else if (spec[at] == '(') {
      terms.back().push_back(spec.substr(at + 1, 2));
      at += 3;
    } else {
      terms.back().push_back(spec.substr(at, 1));
    }
  }
  return terms;
}

// One token for each of `rank` dimensions.
Tokens align(Tokens tokens, size_t rank) {
  if (!tokens.empty() && tokens.back() == "~") {
    tokens.pop_back();
    tokens.resize(rank, "_");
  }
  if (tokens.size() > rank) tokens.erase(tokens.begin(), tokens.end() - static_cast<ptrdiff_t>(rank));
  const bool starred = !tokens.empty() && tokens.front() == "*";
  tokens.insert(tokens.begin(), rank - tokens.size(), starred ? "*" : "_");
  return tokens;
}

bool contains(const Ints& dims, size_t dim) { return std::ranges::count(dims, static_cast<int64_t>(dim)) > 0; }

}  // namespace

RuleBuilder::RuleBuilder(const Graph& graph, const Op& op) : graph_(graph), op_(op) {
  for (const ValueId value : op.inputs) rule_.inputs.emplace_back(shape(value).size());
  for (const ValueId value : op.outputs) rule_.outputs.emplace_back(shape(value).size());
}

const Shape& RuleBuilder::shape(ValueId value) const {
  static const Shape absent;
  return value == kNoValue ? absent : graph_.values[value].shape;
}

std::vector<RuleBuilder::Operand> RuleBuilder::operands() {
  std::vector<Operand> all;
  for (size_t i = 0; i < op_.inputs.size(); ++i) all.push_back({&input(i), &rule_.inputs[i]});
  for (size_t i = 0; i < op_.outputs.size(); ++i) all.push_back({&output(i), &rule_.outputs[i]});
  return all;
}

Ints RuleBuilder::dims_arg(size_t index) const { return dims_of(op_.args.at(index), input(0).size()); }

int RuleBuilder::add_factor(int64_t extent, bool splittable) {
  rule_.factors.push_back({extent, splittable});
  return static_cast<int>(rule_.factors.size() - 1);
}

int RuleBuilder::letter(int key, int64_t extent) {
  const auto [entry, added] = letters_.try_emplace(key);
  if (added) entry->second = add_factor(extent);
  Factor& factor = rule_.factors[entry->second];
  if (factor.extent == 1) factor.extent = extent;
  return entry->second;
}

DimFactors RuleBuilder::read_token(std::string_view token, int64_t size, const std::map<char, int64_t>& known) {
  if (token == "_") return {};
  if (token.size() == 1) return {letter(token[0], size)};
  const int64_t first = known.at(token[0]);
  if (size % first != 0) return {};
  const int outer = letter(token[0], first);
  return {outer, std::isupper(token[1]) != 0 ? add_factor(size / first, false) : letter(token[1], size / first)};
}

RuleBuilder& RuleBuilder::einsum(std::string_view spec, const std::map<char, int64_t>& known) {
  const std::vector<Tokens> terms = parse_terms(spec);
  const std::vector<Operand> all = operands();
  require(terms.size() == all.size(), "the rule ", spec, " does not fit the ", all.size(), " operands of ", op_.name);
  for (size_t index = 0; index < all.size(); ++index) {
    const Shape& sizes = *all[index].shape;
    const Tokens tokens = align(terms[index], sizes.size());
    const auto stars = static_cast<int>(std::ranges::count(tokens, "*"));
    for (int dim = 0; dim < std::ssize(sizes); ++dim) {
      (*all[index].dims)[dim] =
          dim < stars ? DimFactors{letter(dim - stars, sizes[dim])} : read_token(tokens[dim], sizes[dim], known);
    }
  }
  // Only now are the extents final, and the broadcast dimensions known.
  for (const Operand& operand : all) {
    for (size_t dim = 0; dim < operand.shape->size(); ++dim) {
      int64_t extent = 1;
      for (const int factor : (*operand.dims)[dim]) extent *= rule_.factors[factor].extent;
      if (extent != (*operand.shape)[dim]) (*operand.dims)[dim].clear();
    }
  }
  return *this;
}

RuleBuilder& RuleBuilder::pointwise() {
  auto stars = [](size_t count) { return join(std::vector<char>(count, '*'), ","); };
  return einsum(stars(op_.inputs.size()) + "->" + stars(op_.outputs.size()));
}

RuleBuilder& RuleBuilder::except(const Ints& whole) {
  const Shape& first = input(0);
  std::vector<Operand> peers = operands();
  std::erase_if(peers, [&](const Operand& operand) { return operand.shape->size() != first.size(); });
  for (size_t dim = 0; dim < first.size(); ++dim) {
    auto differs = [&](const Operand& operand) { return (*operand.shape)[dim] != first[dim]; };
    if (contains(whole, dim) || std::ranges::any_of(peers, differs)) continue;
    const int factor = add_factor(first[dim]);
    for (const Operand& operand : peers) (*operand.dims)[dim] = {factor};
  }
  return *this;
}

RuleBuilder& RuleBuilder::only(int64_t dim) {
  Ints others(input(0).size());
  std::iota(others.begin(), others.end(), 0);
  std::erase(others, dim);
  return except(others);
}

RuleBuilder& RuleBuilder::reduce(const Ints& dims, std::optional<Reduction> reduction) {
  const Shape& source = input(0);
  const bool keeps_dims = output().size() == source.size();
  size_t position = 0;
  for (size_t dim = 0; dim < source.size(); ++dim) {
    const bool reduced = dims.empty() || contains(dims, dim);
    if (!reduced || reduction) rule_.inputs[0][dim] = {add_factor(source[dim])};
    if (!reduced) {
      for (OperandFactors& result : rule_.outputs) result.at(position) = rule_.inputs[0][dim];
    }
    if (!reduced || keeps_dims) ++position;
  }
  rule_.reduction = reduction.value_or(Reduction::kSum);
  return *this;
}

RuleBuilder& RuleBuilder::linear(std::vector<std::vector<int>> groups) {
  rule_.linear = std::move(groups);
  return *this;
}

RuleBuilder& RuleBuilder::addend(int input) {
  if (op_.inputs.at(input) != kNoValue) rule_.addend = input;
  return *this;
}

RuleBuilder& RuleBuilder::size_arg(char letter, int arg, int element) {
  rule_.size_args.push_back({letters_.at(letter), arg, element});
  return *this;
}

RuleBuilder& RuleBuilder::flops(int64_t count) {
  rule_.flops = count;
  return *this;
}

RuleBuilder& RuleBuilder::view() {
  rule_.view = true;
  return linear({{0}});
}

}  // namespace meshwright
