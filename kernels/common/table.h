#pragma once

#include <map>

#include "kernels/common/kernel.h"

namespace meshwright {

// The makers of kernels, by an op's name with its overload. An op that has none runs on ATen.
using KernelTable = std::map<std::string, std::function<Kernel(const KernelSpec&)>>;

// Those that serve on any device. A back end starts from these, and adds or replaces some.
KernelTable common_kernels();
Kernel make_from(const KernelTable& table, const KernelSpec& spec);

// Whether a kernel's inputs are made row-major first, where it is not known to take any strides.
enum class Operands : uint8_t { kRowMajor, kAsTheyLie };
// Any op that PyTorch's dispatcher knows.
Kernel aten_kernel(const Op& op, const Target& target, Operands operands = Operands::kRowMajor);

void add_attention_kernels(KernelTable& table);
void add_convolution_kernels(KernelTable& table);
void add_layout_kernels(KernelTable& table);
void add_source_kernels(KernelTable& table);
void add_micro_batch_kernels(KernelTable& table);
void add_table_row_kernels(KernelTable& table);
void add_vocabulary_kernels(KernelTable& table);

}  // namespace meshwright
