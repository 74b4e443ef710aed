#pragma once

#include "kernels/common/renumbering.h"
#include "worker/offload/offloader.h"

namespace meshwright {

// Knows which rows of its offloaded tables a plan will touch, where their ids are an input or a view of one.
class Foresight {
 public:
  // An input of the coming run, in host memory. Undefined if it has not arrived.
  using Inputs = std::function<at::Tensor(size_t input)>;

  Foresight(const Plan& plan, const Stage& stage, int rank, const Target& target);

  // At the start of a run. The next will find its tables where this one leaves them.
  void note_tables(const Tensors& inputs);
  void prefetch(const Inputs& inputs, Offloader& offloader) const;

 private:
  struct Lookup {
    size_t ids = 0;  // An input.
    std::vector<Kernel> views;
    Renumbering renumber;
    std::vector<size_t> tables;  // Inputs: the one that is looked up, and its optimizer's states.
  };

  std::vector<Lookup> lookups_;
  std::map<size_t, const void*> addresses_;  // By input.
};

}  // namespace meshwright
