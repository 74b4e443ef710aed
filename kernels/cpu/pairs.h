#pragma once

#include <cstddef>
#include <cstdint>

// Small matrix products in bf16, by AVX-512's instruction that multiplies two pairs of numbers and adds both products
// to a float. A pair lies along the dimension that is summed. Strides count elements.
namespace meshwright::pairs {

using Pair = uint32_t;
// Columns come in multiples of this.
constexpr int64_t kColumns = 16;

// Nothing else may be called otherwise.
bool are_native();

template <class Element>
struct Matrix {
  Element* data = nullptr;
  int64_t stride = 0;  // From row to row.
};

struct Product {
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t steps = 0;  // Pairs.
  const void* a = nullptr;
  int64_t bytes_between_rows = 0;  // Of a.
  int64_t bytes_between_steps = 0;
  Matrix<const Pair> b;  // By step and column.
  Matrix<float> c;
  bool accumulates = false;
};
void multiply(const Product& product);

// Each row becomes a column of its pairs. Zeros fill up the last columns.
void turn(Matrix<const uint16_t> from, int64_t rows, int64_t columns, Matrix<Pair> to);
// Two rows become one of pairs, whose distance is `columns`. Zeros follow an odd last one.
void interleave(Matrix<const uint16_t> from, int64_t rows, int64_t columns, Pair* to);
void interleave(Matrix<const float> from, int64_t rows, int64_t columns, Pair* to);
// Neighbours in a row become a pair.
void narrow(Matrix<const float> from, int64_t rows, int64_t columns, Pair* to);

}  // namespace meshwright::pairs
