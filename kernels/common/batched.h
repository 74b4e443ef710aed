#pragma once

#include "kernels/common/kernel.h"

// What the CPU's and the GPU's kernels of ops::Batched share.
namespace meshwright {

// For a fault of one member.
struct MemberError : std::exception {
  MemberError(size_t index, std::exception_ptr thrown) : member(index), cause(std::move(thrown)) {}
  size_t member;
  std::exception_ptr cause;
};

struct MemberOperands {
  std::span<at::Tensor> inputs;
  std::span<at::Tensor> results;
};

inline MemberOperands operands_of_member(std::span<at::Tensor> operands, std::span<const Op> members, size_t index) {
  const size_t inputs = members[0].inputs.size();
  const size_t results = members[0].outputs.size();
  return {operands.subspan(index * inputs, inputs),
          operands.subspan(members.size() * inputs + index * results, results)};
}

}  // namespace meshwright
