#include <ATen/ops/empty.h>

#include "kernels/common/allocator.h"
#include "kernels/common/random.h"
#include "kernels/common/table.h"
#include "ops/probe.h"
#include "ops/sources.h"

namespace meshwright {
namespace {

// With more digits than the type holds, a uniform draw could round up to 1.
int digits_for(at::ScalarType dtype, bool normal) {
  if (dtype == at::kDouble) return std::numeric_limits<double>::digits;
  if (dtype == at::kHalf && !normal) return std::numeric_limits<at::Half>::digits;
  if (dtype == at::kBFloat16 && !normal) return std::numeric_limits<at::BFloat16>::digits;
  return std::numeric_limits<float>::digits;
}

Kernel full_kernel(const KernelSpec& spec) {
  return [full = ops::Full{{spec.op}}, shape = spec.output_shape(), options = spec.target.options(spec.output_dtype())](
             Tensors&, Scalars scalars) {
    return Tensors{at::empty(shape, options).fill_(scalar_of(full.number(), scalars))};
  };
}

Kernel draw_kernel(const KernelSpec& spec) {
  const ops::Draw view{{spec.op}};
  return [view, draw = spec.target.make_draw({spec.output(), spec.seat, view.is_normal()})](Tensors&, Scalars scalars) {
    return Tensors{draw(scalar_of(view.key(), scalars).toLong())};
  };
}

Kernel probe_kernel(const KernelSpec& spec) {
  const auto probed = std::make_shared<Op>(ops::Probe{{spec.op}}.probed());
  return [probed, kernel = aten_kernel(*probed, spec.target), device = spec.target.device(),
          shape = spec.output_shape()](Tensors& in, Scalars scalars) {
    std::optional<std::vector<TensorType>> types(std::in_place);
    try {
      const Steering into_scratch;
      for (const at::Tensor& result : kernel(in, scalars)) {
        types->push_back({static_cast<DType>(result.scalar_type()), result.sizes().vec()});
      }
    } catch (const std::exception&) {
      types.reset();  // The script then runs the op itself, and so gets an error that it can catch.
    }
    const at::Tensor answer = at::empty(shape, at::kLong);
    encode_probe(types, std::span(answer.data_ptr<int64_t>(), answer.numel()));
    return Tensors{answer.to(device)};
  };
}

}  // namespace

RandomPiece::RandomPiece(const Buffer& buffer, Seat seat, bool is_normal)
    : shape(buffer.local_shape(seat)),
      dtype(static_cast<at::ScalarType>(buffer.type.dtype)),
      normal(is_normal),
      digits(digits_for(dtype, normal)),
      elements(whole_region(buffer.type.shape), buffer.piece(seat), DType::kUInt8) {}

void add_source_kernels(KernelTable& table) {
  table[ops::Full::kName] = full_kernel;
  table[ops::Draw::kUniform] = table[ops::Draw::kNormal] = draw_kernel;
  table[ops::Probe::kName] = probe_kernel;
}

}  // namespace meshwright
