#include "kernels/cuda/formula_kernel.h"

#include <ATen/ExpandUtils.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/sum.h>

#include <bit>

#include "ir/strides.h"
#include "kernels/common/allocator.h"
#include "kernels/common/fused.h"
#include "kernels/cuda/launching.h"

namespace meshwright {
namespace {

using Access = FormulaVariant::Access;
// A walk's inputs are the member's inputs, its outputs, and a sum.

constexpr int64_t kWarp = 32;
// A sum is cut into so many blocks for each multiprocessor, unless that leaves a thread fewer turns than these.
constexpr int64_t kBlocksPerMultiprocessor = 8;
constexpr int64_t kLeastTurns = 8;

Tensors operands_in(const GpuFormula::Member& member) {
  Tensors operands(member.inputs.begin(), member.inputs.end());
  operands.insert(operands.end(), member.outputs.begin(), member.outputs.end());
  return operands;
}

Access access_of(const Walk::Input& operand, const Shape& shape, int64_t width) {
  const bool aligned = word_of(operand.data) % std::min(width * item_size(operand.dtype), kVectorBytes) == 0;
  const bool in_rows = shape.back() % width == 0;
  if (aligned && same_strides(shape, operand.strides, {})) return Access::kDense;
  if (std::ranges::count(operand.strides, 0) == std::ssize(shape)) return Access::kRepeated;
  if (in_rows && operand.strides.back() == 0) return Access::kRepeated;
  const bool rows_aligned = std::all_of(operand.strides.begin(), operand.strides.end() - 1,
                                        [&](int64_t stride) { return stride % width == 0; });
  return aligned && in_rows && rows_aligned && operand.strides.back() == 1 ? Access::kSideBySide : Access::kScattered;
}

// A thread's elements must divide `columns`, unless that is 0.
FormulaVariant variant_of(const Walk& walk, const GpuFormula::Member& member, int64_t columns) {
  FormulaVariant variant{.dims = static_cast<int>(walk.shape.size()),
                         .numbers = static_cast<int>(member.numbers.size())};
  const auto operands = std::span(walk.inputs).first(member.inputs.size() + member.outputs.size());
  int64_t furthest = product(walk.shape);
  bool has_halves = false;
  for (const Walk::Input& operand : operands) {
    int64_t reach = 0;
    for (size_t dim = 0; dim < walk.shape.size(); ++dim) reach += (walk.shape[dim] - 1) * operand.strides[dim];
    furthest = std::max(furthest, reach);
    has_halves = has_halves || item_size(operand.dtype) == 2;
  }
  variant.wide_index = furthest >= INT32_MAX;
  variant.width = static_cast<int>(kVectorBytes / (has_halves ? 2 : 4));
  while (columns % variant.width != 0) variant.width /= 2;
  for (const Walk::Input& operand : operands) {
    (variant.inputs.size() < member.inputs.size() ? variant.inputs : variant.outputs)
        .push_back({operand.dtype, access_of(operand, walk.shape, variant.width)});
  }
  return variant;
}

Gpu::Grid grid_for_sums(const FormulaVariant& variant, int64_t rows, int64_t columns, int64_t blocks) {
  const bool of_rows = variant.sums == FormulaVariant::Sums::kOfRows;
  const int64_t vectors = columns / variant.width;
  const auto wanted =
      static_cast<uint64_t>(of_rows ? std::max(vectors / kLeastTurns, std::min(vectors, kWarp)) : vectors);
  Gpu::Grid grid{.threads_x = std::min<int64_t>(std::bit_ceil(wanted), of_rows ? kBlockThreads : kWarp)};
  grid.threads_y = kBlockThreads / grid.threads_x;
  grid.blocks_x = of_rows ? parts_of(rows, grid.threads_y) : parts_of(vectors, grid.threads_x);
  const int64_t turns = of_rows ? vectors / grid.threads_x : rows / grid.threads_y;
  grid.blocks_y = std::max<int64_t>(std::min(blocks / grid.blocks_x, turns / kLeastTurns), 1);
  return grid;
}

}  // namespace

const GpuFormula::Compiled& GpuFormula::compile(const FormulaVariant& variant) {
  if (const auto known = compiled_.find(variant); known != compiled_.end()) return known->second;
  const FormulaSource source = write_formula(formula_, variant);
  return compiled_[variant] = {gpu_.load(source.text), source.words, source.members};
}

void GpuFormula::append_words(const FormulaVariant& variant, const Walk& walk, int64_t rows, const Member& member,
                              Ints& words) const {
  words.insert(words.end(), {rows, product(walk.shape) / rows});
  words.insert(words.end(), walk.shape.begin(), walk.shape.end());
  auto operand = walk.inputs.begin();
  for (const auto* kinds : {&variant.inputs, &variant.outputs}) {
    for (const FormulaVariant::Operand& kind : *kinds) {
      words.push_back(word_of(operand->data));
      if (kind.access != Access::kDense) words.insert(words.end(), operand->strides.begin(), operand->strides.end());
      ++operand;
    }
  }
  for (const double number : member.numbers) {
    words.push_back(formula_.precision == DType::kFloat64 ? std::bit_cast<int64_t>(number)
                                                          : std::bit_cast<uint32_t>(static_cast<float>(number)));
  }
}

void GpuFormula::run(std::span<const Member> members) {
  struct Lot {
    Ints words;
    int64_t threads = 0;
  };
  std::map<const Compiled*, Lot> lots;
  auto launch = [&](const Compiled& kernel, Lot lot) {
    Gpu::Grid grid = grid_for(lot.threads);
    grid.blocks_y = std::ssize(lot.words) / kernel.words;
    lot.words.resize(kernel.words * kernel.members);
    gpu_.launch(kernel.function, grid, lot.words, gpu_.stream());
  };
  for (const Member& member : members) {
    const at::Tensor& model = member.outputs[0];
    if (model.numel() == 0) continue;
    const Walk walk = walk_of(operands_in(member), model.sizes(), order_of(model));
    FormulaVariant variant = variant_of(walk, member, 0);
    variant.many_members = members.size() > 1;
    const Compiled& kernel = compile(variant);
    Lot& lot = lots[&kernel];
    append_words(variant, walk, 1, member, lot.words);
    lot.threads = std::max(lot.threads, parts_of(model.numel(), variant.width));
    if (std::ssize(lot.words) == kernel.words * kernel.members)
      launch(kernel, std::move(lots.extract(&kernel).mapped()));
  }
  for (auto& [kernel, lot] : lots) launch(*kernel, std::move(lot));
}

void GpuFormula::run(const Member& member, const Ints& dims, std::span<const at::Tensor> sums) {
  Tensors operands = operands_in(member);
  Shape shape;
  for (const at::Tensor& operand : operands) shape = at::infer_size(shape, operand.sizes());
  if (product(shape) == 0) {
    for (const at::Tensor& sum : sums) sum.zero_();
    return;
  }

  // The columns are the dimensions that are summed, or kept, as the one is that lies innermost in memory.
  const at::Tensor& model = *std::ranges::max_element(operands, {}, &at::Tensor::numel);
  Ints order = order_of(model.expand(shape));
  std::erase_if(order, [&](int64_t dim) { return shape[dim] == 1; });
  auto is_summed = [&](int64_t dim) { return std::ranges::count(dims, dim) > 0; };
  const bool of_rows = !order.empty() && is_summed(order.back());
  const auto first_column =
      std::stable_partition(order.begin(), order.end(), [&](int64_t dim) { return is_summed(dim) != of_rows; });
  int64_t rows = 1;
  for (auto dim = order.begin(); dim != first_column; ++dim) rows *= shape[*dim];
  Shape kept = shape;
  for (const int64_t dim : dims) kept.at(dim) = 1;
  operands.push_back(sums[0].view(kept));
  const Walk walk = walk_of(operands, shape, order);

  const int64_t columns = product(shape) / rows;
  FormulaVariant variant = variant_of(walk, member, columns);
  variant.sums = of_rows ? FormulaVariant::Sums::kOfRows : FormulaVariant::Sums::kOfColumns;
  const Gpu::Grid grid = grid_for_sums(variant, rows, columns, kBlocksPerMultiprocessor * gpu_.multiprocessors());
  Ints words;
  append_words(variant, walk, rows, member, words);
  words.insert(words.end(), walk.inputs.back().strides.begin(), walk.inputs.back().strides.end());
  words.push_back(product(kept));

  const Steering into_scratch;
  const auto real = static_cast<at::ScalarType>(formula_.precision);
  Tensors terms;
  for (const at::Tensor& sum : sums) {
    const bool direct = grid.blocks_y == 1 && sum.scalar_type() == real;
    terms.push_back(direct ? sum : at::empty({grid.blocks_y, sum.numel()}, sum.options().dtype(real)));
    words.push_back(word_of(terms.back()));
  }
  gpu_.launch(compile(variant).function, grid, words, gpu_.stream());
  for (size_t index = 0; index < sums.size(); ++index) {
    if (terms[index].is_same(sums[index])) continue;
    at::Tensor flat = sums[index].view(-1);
    flat.scalar_type() == real ? at::sum_out(flat, terms[index], 0) : flat.copy_(terms[index].sum(0));
  }
}

}  // namespace meshwright
