#include "worker/offload/recipe.h"

#include <ATen/ops/empty.h>

#include <cstring>

#include "comm/files/parts.h"
#include "kernels/common/allocator.h"
#include "kernels/common/random.h"
#include "ops/offloading.h"
#include "ops/sources.h"

namespace meshwright {
namespace {

constexpr size_t kMostValues = 6;

Op with_numbers(Op op, Scalars scalars) {
  for (Arg& arg : op.args) {
    if (const auto* input = std::get_if<ScalarInput>(&arg))
      arg = std::visit([](auto number) { return Arg(number); }, scalars[input->slot]);
  }
  op.origin = op.module = -1;
  return op;
}

}  // namespace

std::vector<Run> runs_at(const std::vector<Run>& runs, std::span<const int64_t> positions) {
  std::vector<Run> found;
  auto run = runs.begin();
  int64_t before = 0;
  for (const int64_t position : positions) {
    while (run != runs.end() && position >= before + run->length) before += (run++)->length;
    require(run != runs.end() && position >= before, "row ", position, " lies outside its piece");
    const int64_t index = run->start + position - before;
    found.empty() || found.back().end() != index ? found.push_back({index, 1}) : void(++found.back().length);
  }
  return found;
}

at::Tensor draw_rows(const Op& op, const Buffer& whole, const Region& rows, const Target& target, Scalars scalars) {
  const ops::Draw view{{op}};
  RandomPiece part(whole, {whole.mesh.first}, view.is_normal());
  part.shape = shape_of(rows);
  part.elements = {whole_region(whole.type.shape), rows, DType::kUInt8};
  return target.make_draw(part)(scalar_of(view.key(), scalars).toLong()).to(part.dtype);
}

Recipe::Recipe(Graph graph, Region piece, const Target& target)
    : graph_(std::move(graph)), piece_(std::move(piece)), target_(target), formulas_(graph_.ops.size()) {
  validate(graph_);
  auto is_plain = [](const Op& op) { return ops::is<ops::Draw>(op) || ops::is_fused_without_sums(op); };
  require(graph_.inputs.empty() && graph_.scalar_inputs == 0 && graph_.outputs.size() == 1 && whole().rank() == 2 &&
              std::ranges::all_of(graph_.ops, is_plain),
          "a table's recipe is malformed");
  for (const TensorType& type : graph_.values) buffers_.push_back({type, {Sbp::broadcast()}, {{1}}});
}

std::shared_ptr<Recipe> Recipe::extend(const KernelSpec& spec, size_t result, std::span<const Recipe* const> inputs,
                                       Scalars scalars) {
  Graph graph;
  Op op = with_numbers(spec.op, scalars);
  for (size_t index = 0; index < inputs.size(); ++index) {
    const Graph& given = inputs[index]->graph_;
    const auto first = static_cast<ValueId>(graph.values.size());
    graph.values.insert(graph.values.end(), given.values.begin(), given.values.end());
    for (Op step : given.ops) {
      for (ValueId& value : step.inputs) value += first;
      for (ValueId& value : step.outputs) value += first;
      graph.ops.push_back(std::move(step));
    }
    op.inputs[index] = first + given.outputs[0].value;
  }
  for (ValueId& value : op.outputs) value = graph.add_value(spec.buffers[value].type);
  if (graph.values.size() > kMostValues) return nullptr;
  graph.outputs = {{op.outputs.at(result)}};
  graph.ops.push_back(std::move(op));
  return std::make_shared<Recipe>(std::move(graph), spec.output(result).piece(spec.seat), spec.target);
}

// The count of the piece's numbers, those numbers, and then the graph.
Bytes Recipe::encode() const {
  Ints numbers = flatten(piece_);
  numbers.insert(numbers.begin(), std::ssize(numbers));
  Bytes bytes = meshwright::encode(graph_);
  const std::span head = std::as_bytes(std::span(numbers));
  bytes.insert(bytes.begin(), head.begin(), head.end());
  return bytes;
}

std::shared_ptr<Recipe> Recipe::decode(std::span<const std::byte> bytes, const Target& target) {
  Ints words(bytes.size() / sizeof(int64_t));
  std::memcpy(words.data(), bytes.data(), words.size() * sizeof(int64_t));
  require(!words.empty() && words[0] >= 0 && words[0] < std::ssize(words), "a table's recipe is malformed");
  Graph graph = decode_graph(bytes.subspan((1 + words[0]) * sizeof(int64_t)));
  Region piece = unflatten(std::span(words).subspan(1, words[0]), graph.values.at(graph.outputs.at(0).value).shape);
  return std::make_shared<Recipe>(std::move(graph), std::move(piece), target);
}

std::shared_ptr<Recipe> Recipe::for_piece(Region piece) const {
  return std::make_shared<Recipe>(graph_, std::move(piece), target_);
}

// A draw may be made in a wider type first.
int64_t Recipe::rows_at_once() const {
  const int64_t bytes = shape_of(piece_)[1] * int64_t{sizeof(double)} * (std::ssize(graph_.values) + 2);
  return std::max<int64_t>(ops::kRecipeScratchBytes / std::max<int64_t>(bytes, 1), 1);
}

at::Tensor Recipe::make(std::span<const int64_t> rows) {
  const Steering into_scratch;
  const Region wanted = {runs_at(piece_[0], rows), piece_[1]};
  Tensors values(graph_.values.size());
  for (size_t index = 0; index < graph_.ops.size(); ++index) {
    const Op& op = graph_.ops[index];
    if (ops::is<ops::Draw>(op)) {
      values[op.outputs.at(0)] = draw_rows(op, buffers_[op.outputs[0]], wanted, target_, {});
      continue;
    }
    Tensors operands;
    for (const ValueId value : op.inputs) operands.push_back(values[value]);
    for (const ValueId value : op.outputs) {
      const auto dtype = static_cast<at::ScalarType>(graph_.values[value].dtype);
      operands.push_back(values[value] = at::empty(shape_of(wanted), target_.options(dtype)));
    }
    if (!formulas_[index]) formulas_[index] = make_kernel({buffers_, op, {}, target_});
    formulas_[index](operands, {});
  }
  return values[graph_.outputs[0].value];
}

}  // namespace meshwright
