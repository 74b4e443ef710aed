#pragma once

#include "comm/control/message.h"

namespace meshwright {

// The GPUs that this process may see, as CUDA_VISIBLE_DEVICES has it. It asks the driver if there is one, and opens no
// context, so it takes none of their memory.
class Gpus {
 public:
  Gpus();

  int count() const { return static_cast<int>(gpus_.size()); }
  // With the memory that is free now.
  void describe(wire::WelcomeT& facts) const;

 private:
  void survey();

  std::vector<wire::GpuT> gpus_;
  int driver_ = 0;
  std::string lack_;
};

}  // namespace meshwright
