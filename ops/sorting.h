#pragma once

#include "ops/definition.h"

// Typed views of the ops with which a script sorts rows by a key, counts the keys, and puts the rows back.
namespace meshwright::ops {

// (x, stable?, dim, descending) -> (sorted, order)
struct Sort : View {
  static constexpr const char* kName = "aten::sort";
  bool descending() const { return op.arg<bool>(op.args.size() - 1); }
};

// (x, k, dim, ...) -> (largest, their indices)
struct TopK : View {
  static constexpr const char* kName = "aten::topk";
  int64_t dim(size_t rank) const { return dims_of(op.args.at(2), rank).at(0); }
};

// (x, bins, least, most)
struct Histogram : View {
  static constexpr const char* kName = "aten::histc";
  // With one bin for each whole number from 0 on.
  bool counts_below(int64_t end) const {
    auto is = [&](size_t arg, int64_t number) {
      return op.args.at(arg) == Arg(number) || op.args.at(arg) == Arg(static_cast<double>(number));
    };
    return end > 1 && is(1, end) && is(2, 0) && is(3, end - 1);
  }
};

struct RunningSum : View {
  static constexpr const char* kName = "aten::cumsum";
};

// (ends, x, in 32 bits, right, side, sorter)
struct SearchSorted : View {
  static constexpr const char* kName = "aten::searchsorted";
  bool counts_ends_passed() const { return op.inputs.size() == 3 && op.arg<bool>(3) && op.inputs[2] == kNoValue; }
};

// (end, ...)
struct Count : View {
  static constexpr const char* kName = "aten::arange";
  static bool matches(const Op& op) { return op.name == OpName(kName); }
};

// (x, divisor)
struct FloorDivide : View {
  static constexpr const char* kName = "aten::floor_divide";
  static constexpr size_t kDivisor = 1;
  const int64_t* constant_divisor() const { return std::get_if<int64_t>(&op.args.at(kDivisor)); }
};

// x[index] or x.index_select(0, index), with the inputs (x, index)
struct TakeRows : View {
  static bool matches(const Op& op) {
    static const OpName index("aten::index.Tensor");
    static const OpName select("aten::index_select");
    return op.inputs.size() == 2 && (op.name == index || (op.name == select && op.arg<int64_t>(1) == 0));
  }
};

// x[index] = rows, x[index] += rows or x.index_copy(0, index, rows), with the inputs (x, index, rows)
struct PutRows : View {
  static bool matches(const Op& op) {
    static const OpDefinition* const copy = &definition_of(OpName("aten::index_copy"));
    return op.inputs.size() == 3 && (is_index_put(op) || (&definition_of(op) == copy && op.arg<int64_t>(1) == 0));
  }
  bool accumulates() const { return is_index_put(op) && op.arg<bool>(3); }

 private:
  static bool is_index_put(const Op& op) {
    static const OpDefinition* const put = &definition_of(OpName("aten::index_put"));
    return &definition_of(op) == put;
  }
};

}  // namespace meshwright::ops
