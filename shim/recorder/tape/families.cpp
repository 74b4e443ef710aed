#include "shim/recorder/tape/families.h"

#include <algorithm>

#include "ir/wire.h"
#include "ops/offsets.h"

namespace meshwright {
namespace {

using Family = Families::Family;

// Two fix a line, and the third confirms it.
constexpr size_t kFewestSamples = 3;
constexpr size_t kMostSamples = 6;
constexpr int kMostSizes = 12;
constexpr size_t kMostKeptNumbers = size_t{1} << 20;
constexpr size_t kMostOutlines = 256;
constexpr size_t kMostCountedSizes = 1024;
// Sizes that have come so often, and in such a share of the family's runs, are worth plans of their own.
constexpr int64_t kFrequentRuns = 16;
constexpr int64_t kFrequentShare = 5;
// An outline is given up after so many families, or plans for one member each, which the plan cache cannot evict.
constexpr int kMostFits = 12;
constexpr size_t kMostLonePlans = 32;
constexpr size_t kMostLonePlansAtFirst = 3;
// A dimension of 1 broadcasts, and one of 0 has no pieces.
constexpr int64_t kLeastDimension = 2;

// A collision only makes some slices look as if they changed.
uint64_t hash_of_ops(const Segment& segment) {
  uint64_t hash = 0;
  auto add = [&](uint64_t fact) { hash = hash * 0x9e3779b97f4a7c15 + fact; };
  for (const CallPtr& call : segment.steps) add(std::hash<std::string>()(call->op.name.text()));
  for (const Segment::Input& input : segment.inputs) add(input.weight ? product(input.geometry->sizes) : 0);
  return hash;
}

// In the order in which they are explained, each by those before.
enum class Kind : uint8_t { kDimension, kArgument, kOffset };

// By place.
std::vector<Kind> kinds_in(Graph& graph) {
  std::vector<Kind> of_ops;
  for (const Op& op : graph.ops) {
    for (size_t arg = 0; arg < op.args.size(); ++arg) {
      Op alone{.args = {op.args[arg]}};
      Numbers numbers;
      numbers.add(alone);
      of_ops.insert(of_ops.end(), numbers.size(), is_offset(op, arg) ? Kind::kOffset : Kind::kArgument);
    }
  }
  std::vector<Kind> kinds(Numbers(graph).size() - of_ops.size(), Kind::kDimension);
  kinds.insert(kinds.end(), of_ops.begin(), of_ops.end());
  return kinds;
}

// Any other argument may be a dimension's index or a choice, so it must be a multiple of dimensions.
std::optional<Family> fit(std::span<const Ints> samples, const std::vector<Kind>& kinds) {
  std::map<std::pair<Kind, Ints>, std::vector<size_t>> places;  // The smaller ones come first.
  for (size_t place = 0; place < kinds.size(); ++place) {
    if (std::optional<Ints> seen = differences_at(samples, place))
      places[{kinds[place], std::move(*seen)}].push_back(place);
  }
  Family family{.numbers = samples.back()};
  SizeFit formulas;
  for (const auto& [key, where] : places) {
    using enum SizeFit::Form;
    const auto& [kind, seen] = key;
    std::optional<int> formula =
        formulas.explain(seen, kind == Kind::kDimension ? kGrowing : (kind == Kind::kOffset ? kAny : kProduct));
    if (!formula && (kind == Kind::kArgument || formulas.sizes() == kMostSizes)) return std::nullopt;
    if (!formula) {
      formula = formulas.add_size(seen);
      family.places.push_back(where[0]);
    }
    if (kind == Kind::kDimension) {
      formulas.formulas[*formula].least = kLeastDimension;
      formulas.formulas[*formula].most = std::ranges::max(seen);
    }
    for (const size_t place : where) family.sizing.uses.push_back({place, *formula});
  }
  std::ranges::sort(family.sizing.uses, {}, &Sizing::Use::place);
  family.sizing.formulas = std::move(formulas.formulas);
  return family;
}

std::optional<Ints> sizes_in(const Ints& numbers, const Family& family) {
  Ints sizes;
  for (const size_t place : family.places) sizes.push_back(numbers.at(place));
  const std::optional<Ints> values = family.sizing.evaluate(sizes);
  if (!values) return std::nullopt;
  Ints expected = family.numbers;
  for (const Sizing::Use& use : family.sizing.uses) expected[use.place] = (*values)[use.formula];
  return expected == numbers ? std::optional(sizes) : std::nullopt;
}

bool has_ordinary_dimensions(const Sizing& sizing, const Ints& sizes) {
  return std::ranges::equal(sizing.evaluate(sizes).value(), sizing.formulas,
                            [](int64_t value, const Sizing::Formula& formula) { return value >= formula.least; });
}

}  // namespace

Families::Outline& Families::outline_for(uint64_t hash) {
  const auto known = std::ranges::find(by_use_, hash, &Outline::hash);
  known == by_use_.end() ? void(by_use_.push_front({hash})) : by_use_.splice(by_use_.begin(), by_use_, known);
  size_t numbers = 0;
  size_t count = 0;
  by_use_.erase(std::find_if(std::next(by_use_.begin()), by_use_.end(),
                             [&](const Outline& each) {
                               for (const Ints& sample : each.samples) numbers += sample.size();
                               ++count;
                               return count > kMostOutlines || (count > kMostSamples && numbers > kMostKeptNumbers);
                             }),
                by_use_.end());
  return by_use_.front();
}

std::pair<Graph, std::optional<Families::Member>> Families::find(const Segment& segment) {
  if (slices_.size() > kMostOutlines) slices_.clear();
  SliceLog& log = slices_[hash_of_ops(segment)];
  Graph graph = build_graph(segment, &log);
  std::optional<Member> member = find(graph, log.spelling());
  return {std::move(graph), std::move(member)};
}

std::optional<Families::Member> Families::find(Graph& graph, int spelling) {
  const Numbers places(graph);
  const Ints numbers = places.take();
  const Bytes blank = encode(graph);
  places.restore(numbers);
  Outline& outline = outline_for(
      std::hash<std::string_view>()({reinterpret_cast<const char*>(blank.data()), blank.size()}) + spelling);
  if (outline.lone_plans.size() >= (outline.has_had_range ? kMostLonePlans : kMostLonePlansAtFirst))
    return std::nullopt;

  std::optional<Ints> sizes = outline.family ? sizes_in(numbers, *outline.family) : std::nullopt;
  if (!sizes && outline.fits < kMostFits) {
    std::vector<Ints>& samples = outline.samples;
    outline.family.reset();
    outline.runs.clear();
    std::erase(samples, numbers);
    samples.push_back(numbers);
    if (samples.size() > kMostSamples) samples.erase(samples.begin(), samples.end() - kMostSamples);
    for (std::span latest(samples); latest.size() >= kFewestSamples && !outline.family; latest = latest.subspan(1))
      outline.family = fit(latest, kinds_in(graph));
    if (!outline.family) return std::nullopt;
    ++outline.fits;
    sizes = sizes_in(numbers, *outline.family);
  }
  if (!sizes || !has_ordinary_dimensions(outline.family->sizing, *sizes)) return std::nullopt;

  if (outline.runs.size() > kMostCountedSizes) outline.runs.clear();
  outline.all_runs = outline.runs.empty() ? 1 : outline.all_runs + 1;
  const int64_t runs = ++outline.runs[*sizes];
  if (runs >= kFrequentRuns && runs * kFrequentShare >= outline.all_runs) return std::nullopt;
  return Member{&*outline.family, std::move(*sizes)};
}

void Families::note_plan(int plan, bool has_range) {
  Outline& outline = by_use_.front();
  outline.has_had_range = outline.has_had_range || has_range;
  if (!has_range) outline.lone_plans.insert(plan);
}

void Families::forget(int64_t segment) {
  for (Outline& outline : by_use_) {
    if (outline.family && outline.family->segment == segment) outline.family->segment = -1;
  }
}

std::vector<Sizing::Use> uses_in_ports(Graph graph, const Sizing& sizing) {
  const Numbers numbers(graph);
  for (const Sizing::Use& use : sizing.uses)
    numbers.set(use.place, -1 - use.formula);  // No true dimension is negative.
  Ints marks;
  auto add = [&](ValueId value) { std::ranges::copy(graph.values[value].shape, std::back_inserter(marks)); };
  for (const GraphInput& input : graph.inputs) add(input.value);
  for (const GraphOutput& output : graph.outputs) add(output.value);
  std::vector<Sizing::Use> uses;
  for (size_t place = 0; place < marks.size(); ++place) {
    if (marks[place] < 0) uses.push_back({place, static_cast<int>(-1 - marks[place])});
  }
  return uses;
}

}  // namespace meshwright
