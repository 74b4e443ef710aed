#pragma once

#include <string>

#include "kernels/cpu/primitive.h"

// PyTorch ships the headers of another oneDNN version, so the two must never meet in one file. oneDNN picks its vector
// instructions when it runs.
namespace meshwright::onednn {

// Each returns null if oneDNN has only its slow reference code for the case.
std::shared_ptr<const Primitive> matmul(const Array& a, const Array& b, bool bias);
// Its operands must have no gaps.
std::shared_ptr<const Primitive> convolution(const Convolution& problem);

std::string version();
bool has_amx();

}  // namespace meshwright::onednn
