#pragma once

#include <map>

#include "kernels/common/kernel.h"
#include "kernels/common/walk.h"
#include "kernels/cuda/formula_source.h"
#include "kernels/cuda/gpu.h"

namespace meshwright {

// Evaluates a formula on a GPU in one pass over its operands, with a kernel compiled for the way in which they lie.
class GpuFormula {
 public:
  // Inputs are broadcast against each other. An output may be the very memory of an input that lies as it does.
  struct Member {
    std::span<const at::Tensor> inputs;
    std::span<const at::Tensor> outputs;
    std::vector<double> numbers;
  };

  GpuFormula(Gpu& gpu, Formula formula) : gpu_(gpu), formula_(std::move(formula)) {}

  // Those that are alike share a launch.
  void run(std::span<const Member> members);
  // The results after those in `member.outputs` are summed over `dims`, into `sums`. Those are row-major.
  void run(const Member& member, const Ints& dims, std::span<const at::Tensor> sums);

 private:
  struct Compiled {
    Gpu::Function function;
    int64_t words;
    int64_t members;
  };

  const Compiled& compile(const FormulaVariant& variant);
  void append_words(const FormulaVariant& variant, const Walk& walk, int64_t rows, const Member& member,
                    Ints& words) const;

  Gpu& gpu_;
  Formula formula_;
  std::map<FormulaVariant, Compiled> compiled_;
};

}  // namespace meshwright
