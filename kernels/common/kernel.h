#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <span>
#include <vector>

#include "ir/plan.h"
#include "ops/batched.h"
#include "ops/fused.h"
#include "ops/indexing.h"

namespace meshwright {

using Tensors = std::vector<at::Tensor>;
using Scalars = std::span<const Scalar>;

// Computes one op's pieces. Absent operands are undefined tensors. Inputs may have any strides, and so may results,
// which may alias them. A kernel may overwrite an input only if it holds the sole reference to its memory, and keeps no
// tensor from one call to the next.
using Kernel = std::function<Tensors(Tensors& inputs, Scalars scalars)>;

struct KernelSpec;
struct RandomPiece;

// What kernels run on. Each back end has one, with a table of its kernels, and shared code asks it nothing else.
class Target {
 public:
  struct Capabilities {
    bool tuned = true;                 // It uses kernels of its own, where the setting lets it.
    bool keeps_channels_last = false;  // ATen's kernels on images are to get them as they lie.
    bool folds_constants = false;      // Copying a constant's result beats computing it.
    bool is_asynchronous = false;    // Kernels run behind their caller, and a fault in one ends all use of the device.
    bool has_own_memory = false;     // Even an operand that is never written takes it.
    bool copies_may_differ = false;  // Two ranks can get other bits from the same operands.
    bool has_all_ops_in_16_bits = false;
    std::optional<DType> fast_16_bits;  // A type in which its arithmetic is faster.
    bool needs_large_ops = false;       // To reach its speed.
  };

  explicit Target(const Capabilities& capabilities) : can(capabilities) {}
  Target(const Target&) = delete;
  Target& operator=(const Target&) = delete;
  virtual ~Target() = default;

  virtual c10::Device device() const = 0;
  at::TensorOptions options(at::ScalarType dtype) const { return at::TensorOptions(dtype).device(device()); }
  // Does all the look-ups that the op needs, once. Throws if there is no such op.
  virtual Kernel make_kernel(const KernelSpec& spec) const = 0;
  // Gives the piece's elements for a key.
  virtual std::function<at::Tensor(int64_t key)> make_draw(const RandomPiece& piece) const = 0;
  // The generator of ATen's own random kernels.
  virtual void seed(int64_t key) const = 0;
  // Outside the pool.
  virtual std::shared_ptr<std::byte> zeros(size_t bytes) const = 0;

  const Capabilities can;
};

// One op as one rank sees it in one micro-batch. A kernel may refer to the buffers and the op for as long as it lives.
struct KernelSpec {
  const std::vector<Buffer>& buffers;
  const Op& op;
  Seat seat;
  const Target& target;
  bool* copies_differ = nullptr;  // After each call: whether other ranks may have got other bits for the same result.

  const Buffer& input(size_t index) const { return buffers[op.inputs.at(index)]; }
  const Buffer& output(size_t index = 0) const { return buffers[op.outputs.at(index)]; }
  Shape input_shape(size_t index) const { return input(index).local_shape(seat); }
  Shape output_shape(size_t index = 0) const { return output(index).local_shape(seat); }
  at::ScalarType output_dtype(size_t index = 0) const { return static_cast<at::ScalarType>(output(index).type.dtype); }
};

inline Kernel make_kernel(const KernelSpec& spec) { return spec.target.make_kernel(spec); }

// Whether the op's kernel makes no results, but fills tensors that follow its inputs.
inline bool fills_results(const Op& op) { return ops::is<ops::Fused>(op) || ops::is<ops::Batched>(op); }

// Whether PyTorch has a kernel on the target for an op, which is named with its overload.
bool has_kernel(const std::string& name, const Target& target);

// The number in a constant argument, or in the scalar input that it names.
at::Scalar scalar_of(const Arg& arg, Scalars scalars);

// `tensor` itself if it is row-major, or else a copy in scratch memory.
at::Tensor row_major(const at::Tensor& tensor);

// `tensor` itself if it may be overwritten, or else a copy.
at::Tensor writable(at::Tensor&& tensor);

}  // namespace meshwright
