#include "ir/sizing.h"

#include <algorithm>
#include <cmath>

#include <utility>
#include "base/overloaded.h"

namespace meshwright {
namespace {

using Formula = Sizing::Formula;

constexpr size_t kFormulaWords = 9;
// The search for a product is cubic in these.
constexpr int kMostFactorsTried = 48;

bool is_whole(double number) {
  return std::abs(number) < 0x1p53 && number == std::trunc(number) && !std::signbit(number);
}

// `known` gives an earlier formula's value.
template <class Known>
std::optional<int64_t> value_of(const Formula& formula, Known known) {
  int64_t value = formula.factor;
  for (const int other : formula.times) {
    if (other >= 0 && __builtin_mul_overflow(value, known(other), &value)) return std::nullopt;
  }
  if (formula.plus >= 0 && __builtin_add_overflow(value, known(formula.plus), &value)) return std::nullopt;
  return __builtin_add_overflow(value, formula.constant, &value) ? std::nullopt : std::optional(value);
}

}  // namespace

Numbers::Numbers(Graph& graph) {
  std::vector<bool> is_weight(graph.values.size());
  for (const GraphInput& input : graph.inputs) is_weight[input.value] = input.weight;
  for (const GraphOutput& output : graph.outputs) is_weight[output.value] = is_weight[output.value] || output.weight;
  for (size_t value = 0; value < graph.values.size(); ++value) {
    if (!is_weight[value]) add(graph.values[value].shape);
  }
  for (Op& op : graph.ops) add(op);
}

Numbers::Numbers(Plan& plan) {
  for (Buffer& buffer : plan.buffers) add(buffer);
  for (Stage& stage : plan.stages) {
    for (Instruction& instruction : stage.instructions) add(instruction);
  }
}

Numbers::Numbers(std::vector<Placement>& inputs, std::vector<Placement>& outputs) {
  for (auto* placements : {&inputs, &outputs}) {
    for (Placement& placement : *placements) add(placement.layout);
  }
}

void Numbers::add(Ints& numbers) {
  for (int64_t& number : numbers) add(number);
}

void Numbers::add(Layout& layout) {
  for (Sbp& state : layout) {
    if (state.is_split()) add(state.outer), add(state.extent);
  }
}

// A mean divides by its count, as a real.
void Numbers::add(Op& op) {
  for (Arg& arg : op.args) {
    std::visit(Overloaded{[&](int64_t& number) { add(number); }, [&](Ints& numbers) { add(numbers); },
                          [&](double& real) {
                            if (is_whole(real)) places_.emplace_back(&real);
                          },
                          [](auto&) {}},
               arg);
  }
}

void Numbers::add(Buffer& buffer) {
  add(buffer.type.shape);
  add(buffer.layout);
  if (buffer.micro_batch && buffer.micro_batch->is_split())
    add(buffer.micro_batch->outer), add(buffer.micro_batch->extent);
}

void Numbers::add(Instruction& instruction) {
  auto* compute = std::get_if<Compute>(&instruction.action);
  if (compute == nullptr) return;
  add(compute->op);
  add(compute->loops);
  add(compute->flops);
}

void Numbers::set(size_t place, int64_t value) const {
  std::visit([&]<class Number>(Number* number) { *number = static_cast<Number>(value); }, places_.at(place));
}

Ints Numbers::values() const {
  Ints all;
  all.reserve(places_.size());
  for (const auto& place : places_)
    all.push_back(std::visit([](auto* number) { return static_cast<int64_t>(*number); }, place));
  return all;
}

Ints Numbers::take() const {
  Ints all = values();
  for (size_t place = 0; place < all.size(); ++place) set(place, 0);
  return all;
}

void Numbers::restore(const Ints& values) const {
  for (size_t place = 0; place < values.size(); ++place) set(place, values[place]);
}

std::optional<Ints> Sizing::evaluate(const Ints& sizes) const {
  Ints values;
  for (const Formula& formula : formulas) {
    require(formula.size < std::ssize(sizes), "a run lacks one of its sizes");
    const std::optional<int64_t> value =
        formula.size >= 0 ? sizes[formula.size] : value_of(formula, [&](int other) { return values[other]; });
    if (!value) return std::nullopt;
    values.push_back(*value);
  }
  return values;
}

bool Sizing::covers(const Ints& sizes) const {
  const std::optional<Ints> values = evaluate(sizes);
  return values && std::ranges::equal(*values, formulas, [](int64_t value, const Formula& formula) {
           return formula.least <= value && value <= formula.most;
         });
}

void Sizing::apply(const Ints& sizes, const Numbers& numbers) const {
  const std::optional<Ints> values = evaluate(sizes);
  if (!values) fail("a run's sizes are too large");
  for (const Use& use : uses) numbers.set(use.place, (*values)[use.formula]);
}

Ints Sizing::flatten() const {
  if (formulas.empty()) return {};
  Ints flat = {std::ssize(formulas)};
  for (const auto& [size, factor, times, plus, constant, least, most] : formulas)
    flat.insert(flat.end(), {size, factor, times[0], times[1], times[2], plus, constant, least, most});
  for (const Use& use : uses) flat.insert(flat.end(), {static_cast<int64_t>(use.place), use.formula});
  return flat;
}

Sizing Sizing::parse(std::span<const int64_t> flat) {
  Sizing sizing;
  auto take = [&](size_t count) {
    require(count <= flat.size(), "a sizing is cut short");
    return std::exchange(flat, flat.subspan(count)).first(count);
  };
  auto earlier = [&](int64_t index) {
    require(index >= -1 && index < std::ssize(sizing.formulas), "a sizing names a formula that it lacks");
    return static_cast<int>(index);
  };
  for (int64_t left = flat.empty() ? 0 : take(1)[0]; left > 0; --left) {
    const auto words = take(kFormulaWords);
    const std::array times = {earlier(words[2]), earlier(words[3]), earlier(words[4])};
    sizing.formulas.push_back(
        {static_cast<int>(words[0]), words[1], times, earlier(words[5]), words[6], words[7], words[8]});
  }
  while (!flat.empty()) {
    const auto words = take(2);
    require(words[0] >= 0 && earlier(words[1]) >= 0, "a sizing has a use without a place or a formula");
    sizing.uses.push_back({static_cast<size_t>(words[0]), static_cast<int>(words[1])});
  }
  return sizing;
}

SizeFit::SizeFit(const Sizing& known, const std::vector<Ints>& samples)
    : formulas(known.formulas), seen_(formulas.size()), sizes_(static_cast<int>(samples.at(0).size())) {
  for (const Ints& sizes : samples) {
    const Ints values = known.evaluate(sizes).value();
    for (size_t index = 0; index < values.size(); ++index) seen_[index].push_back(values[index]);
  }
}

int SizeFit::add_size(const Ints& seen) {
  formulas.push_back({.size = sizes_++});
  seen_.push_back(seen);
  return static_cast<int>(formulas.size() - 1);
}

// Finds the factor, and with `form` the constant, unless the formula has a sum.
std::optional<int> SizeFit::try_out(Formula formula, const Ints& seen, Form form) {
  auto in_sample = [&](size_t sample) { return value_of(formula, [&](int other) { return seen_[other][sample]; }); };
  if (formula.plus < 0) {
    const size_t other = std::ranges::find_if(seen, [&](int64_t each) { return each != seen[0]; }) - seen.begin();
    const std::optional<int64_t> first = in_sample(0);
    const std::optional<int64_t> second = in_sample(other);
    int64_t rise = 0;
    int64_t run = 0;
    if (!first || !second || __builtin_sub_overflow(seen[other], seen[0], &rise) ||
        __builtin_sub_overflow(*second, *first, &run) || run == 0 || rise == INT64_MIN)
      return std::nullopt;
    formula.factor = rise / run;
    const std::optional<int64_t> multiple = in_sample(0);
    if (!multiple || (form != Form::kProduct && __builtin_sub_overflow(seen[0], *multiple, &formula.constant)))
      return std::nullopt;
  }
  if (formula.factor < 0 && form != Form::kAny) return std::nullopt;
  for (size_t sample = 0; sample < seen.size(); ++sample) {
    if (in_sample(sample) != seen[sample]) return std::nullopt;
  }
  formulas.push_back(formula);
  seen_.push_back(seen);
  return static_cast<int>(formulas.size() - 1);
}

// The forms with fewer free numbers come first, as they fit by chance least often.
std::optional<int> SizeFit::explain(const Ints& seen, Form form) {
  if (const auto same = std::ranges::find(seen_, seen); same != seen_.end())
    return static_cast<int>(same - seen_.begin());
  const int known = std::min(static_cast<int>(formulas.size()), kMostFactorsTried);
  for (int third = -1; third < known; ++third) {
    for (int second = third; second < known; ++second) {
      for (int first = std::max(second, 0); first < known; ++first) {
        if (const auto found = try_out({.times = {first, second, third}}, seen, Form::kProduct)) return found;
      }
    }
  }
  if (form == Form::kProduct) return std::nullopt;
  for (int first = 0; first < known; ++first) {
    if (const auto found = try_out({.times = {first, -1, -1}}, seen, form)) return found;
  }
  for (int first = 0; first < known; ++first) {
    for (int second = 0; second < known; ++second) {
      for (const int sign : {1, -1}) {
        if (const auto found = try_out({.factor = sign, .times = {first, -1, -1}, .plus = second}, seen, form))
          return found;
      }
    }
  }
  return std::nullopt;
}

std::vector<Placement> outline_of(std::vector<Placement> placements) {
  std::vector<Placement> none;
  Numbers(placements, none).take();
  return placements;
}

std::optional<Ints> differences_at(std::span<const Ints> samples, size_t place) {
  if (std::ranges::all_of(samples, [&](const Ints& each) { return each[place] == samples[0][place]; }))
    return std::nullopt;
  Ints seen;
  for (const Ints& each : samples) seen.push_back(each[place]);
  return seen;
}

}  // namespace meshwright
