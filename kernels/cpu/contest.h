#pragma once

#include "kernels/cpu/primitive.h"

// Chooses among Meshwright's own kernels, oneDNN's and a BLAS, by timing each on a problem of the same kind and about
// the same size. The verdict is kept in the user's cache, so all workers of a machine, and those that replace
// them, round alike. Without such a cache nothing is timed.
namespace meshwright {

// Work that several ranks repeat, or that the script wants deterministic, has to give the same bits on other machines
// too, so it is not timed either.
enum class Repeated : bool { kNo, kYes };

using Blas = std::shared_ptr<const Primitive> (*)(const Array& a, const Array& b, bool bias);

// Null if the BLAS is.
std::shared_ptr<const Primitive> fastest_matmul(const Array& a, const Array& b, bool bias, Repeated repeated,
                                                Blas blas);
// Null if none has good code for it. Its operands must have no gaps.
std::shared_ptr<const Primitive> fastest_convolution(const Convolution& problem, Repeated repeated, Blas blas);

}  // namespace meshwright
