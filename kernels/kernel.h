#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <span>
#include <vector>

#include "ir/plan.h"
#include "kernels/gpu/gpu.h"

namespace meshwright {

using Tensors = std::vector<at::Tensor>;
using Scalars = std::span<const Scalar>;

// Computes one op's pieces. Absent operands are undefined tensors. Inputs may have any strides, and so may results,
// which may alias them. A kernel may overwrite an input only if it holds the sole reference to its memory, and keeps no
// tensor from one call to the next.
using Kernel = std::function<Tensors(Tensors& inputs, Scalars scalars)>;

// What kernels run on.
struct Target {
  bool tuned = true;
  Gpu* gpu = nullptr;  // Null for the CPU.

  c10::Device device() const { return gpu == nullptr ? c10::Device(c10::kCPU) : gpu->device(); }
  at::TensorOptions options(at::ScalarType dtype) const { return at::TensorOptions(dtype).device(device()); }
};

// One op as one rank sees it in one turn. A kernel may refer to the buffers and the op for as long as it lives.
struct KernelSpec {
  const std::vector<Buffer>& buffers;
  const Op& op;
  Seat seat;
  Target target;
  bool* copies_differ = nullptr;  // After each call: whether other ranks may have got other bits for the same result.

  const Buffer& input(size_t index) const { return buffers[op.inputs.at(index)]; }
  const Buffer& output(size_t index = 0) const { return buffers[op.outputs.at(index)]; }
  Shape input_shape(size_t index) const { return input(index).local_shape(seat); }
  Shape output_shape(size_t index = 0) const { return output(index).local_shape(seat); }
  at::ScalarType output_dtype(size_t index = 0) const { return static_cast<at::ScalarType>(output(index).type.dtype); }
};

// Does all the look-ups that the op needs, once. Throws if there is no such op.
Kernel make_kernel(const KernelSpec& spec);

// Whether the op's kernel makes no results, but fills tensors that follow its inputs.
bool fills_results(const Op& op);

// Whether PyTorch has a kernel on the target for an op, which is named with its overload.
bool has_kernel(const std::string& name, Target target);

// Otherwise its kernel serves in any turn in which the op's arguments and its pieces' shapes are the same.
bool depends_on_turn(const Op& op);

// The number in a constant argument, or in the scalar input that it names.
at::Scalar scalar_of(const Arg& arg, Scalars scalars);

// `tensor` itself if it is row-major, or else a copy in scratch memory.
at::Tensor row_major(const at::Tensor& tensor);

// `tensor` itself if it may be overwritten, or else a copy.
at::Tensor writable(at::Tensor&& tensor);

}  // namespace meshwright
