#include "kernels/cpu/routines.h"

#include <algorithm>

#include "ir/strides.h"

namespace meshwright {
namespace {

bool is_convertible(DType dtype) {
  using enum DType;
  return dtype == kFloat32 || dtype == kBFloat16 || dtype == kFloat16 || dtype == kBool;
}

struct Strided {
  const void* data;
  const int64_t* strides;
  int64_t item_bytes;
};

}  // namespace

Routines& Routines::of(const Pointwise::Program& program) {
  static std::mutex mutex;
  // A worker's threads may still be at work when it exits.
  static auto* const known = new std::map<Pointwise::Program, std::unique_ptr<Routines>>();
  const std::lock_guard lock(mutex);
  const auto [entry, added] = known->try_emplace(program);
  if (added) entry->second = std::make_unique<Routines>(entry->first);
  return *entry->second;
}

const Routine* Routines::find(const Routine::Signature& signature) {
  const std::lock_guard lock(mutex_);
  const auto [entry, added] = routines_.try_emplace(signature);
  if (added) entry->second = Routine::assemble(program_, signature);
  return entry->second.get();
}

bool Routines::run(const Walk& operands, int64_t begin, int64_t end) {
  const Shape& shape = operands.shape;
  const size_t last = shape.size() - 1;
  if (shape[last] < Routine::kLanes) return false;
  thread_local Routine::Signature signature;
  thread_local std::vector<Strided> arrays;
  thread_local std::vector<Routine::Cursor> cursors;
  signature.operands.clear();
  signature.inputs = operands.inputs.size();
  arrays.clear();
  auto take = [&](const void* data, DType dtype, const Ints& strides) {
    signature.operands.push_back({dtype, strides[last] != 0});
    arrays.push_back({data, strides.data(), item_size(dtype)});
    return strides[last] == 0 || strides[last] == 1;
  };
  const Ints dense = dense_strides(shape);
  for (const Walk::Input& input : operands.inputs) {
    if (!take(input.data, input.dtype, input.strides) || !is_convertible(input.dtype)) return false;
  }
  for (const Walk::Output& output : operands.outputs) {
    if (!take(output.data, output.dtype, dense) || !is_convertible(output.dtype)) return false;
  }
  for (const double* totals : operands.sums) {
    if (!take(totals, DType::kFloat64, operands.sum_strides)) return false;
  }
  const Routine* routine = find(signature);
  if (routine == nullptr) return false;

  for (int64_t first = begin; first < end;) {
    cursors.clear();
    for (const Strided& array : arrays)
      cursors.push_back(
          {static_cast<const std::byte*>(array.data), last > 0 ? array.strides[last - 1] * array.item_bytes : 0});
    int64_t length = 0;
    int64_t rows = 1;
    int64_t rest = first;
    for (size_t dim = shape.size(); dim-- > 0;) {
      const int64_t index = rest % shape[dim];
      rest /= shape[dim];
      if (dim == last) length = std::min(shape[last] - index, end - first);
      if (dim + 1 == last && length == shape[last]) rows = std::min(shape[dim] - index, (end - first) / length);
      for (size_t at = 0; at < arrays.size(); ++at)
        cursors[at].row += index * arrays[at].strides[dim] * arrays[at].item_bytes;
    }
    routine->run(cursors.data(), operands.numbers.data(), length, rows);
    first += length * rows;
  }
  return true;
}

}  // namespace meshwright
