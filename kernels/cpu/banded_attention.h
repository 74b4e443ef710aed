#pragma once

#include <array>

#include "ir/region.h"

namespace meshwright {

// Attention in single precision, for a band of queries at a time, whose scores never leave the cache. Under a causal
// mask it skips the keys that the whole band cannot see. Operands in bf16 are widened, a head of keys at a time, or
// multiplied in pairs.
struct BandedAttention {
  // By batch, head, position and feature.
  struct Heads {
    void* data = nullptr;
    std::array<int64_t, 4> strides{};
    bool is_narrow = false;  // Its elements are bf16, and its features lie side by side. Never so for the mask.

    template <class Element = float>
    Element* at(int64_t item, int64_t head, int64_t position) const {
      return static_cast<Element*>(data) + item * strides[0] + head * strides[1] + position * strides[2];
    }
  };

  int64_t batch = 0;
  int64_t heads = 0;
  int64_t groups = 0;  // Heads of keys and values.
  int64_t queries = 0;
  int64_t keys = 0;
  int64_t key_width = 0;
  int64_t value_width = 0;
  bool causal = false;
  float scale = 1;
  double dropout = 0;
  const Slice* noise = nullptr;  // Which of all ranks' scores these are, if some are dropped.
  int64_t noise_key = 0;
  // For narrow operands, whose widths are multiples of pairs::kColumns. Without dropout the weights and their gradients
  // are then rounded to bf16 for their products, as in PyTorch's flash kernel. With it they are not, as in PyTorch.
  bool multiplies_pairs = false;

  Heads query, key, value;
  Heads mask;             // It is added to the scores, if there is one.
  Heads output, log_sum;  // The forward pass writes these, and the backward pass reads them.
  Heads gradient;         // Of the output. It makes this the backward pass.
  std::array<Heads, 3> slopes;

  int64_t scratch_floats() const;
  void run(float* scratch) const;
};

}  // namespace meshwright
