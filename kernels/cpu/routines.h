#pragma once

#include <map>
#include <mutex>

#include "kernels/cpu/assembler.h"

namespace meshwright {

// One program's machine code, for each signature that it has met. A process assembles each once.
class Routines {
 public:
  static Routines& of(const Pointwise::Program& program);

  explicit Routines(const Pointwise::Program& program) : program_(program) {}

  // As Pointwise::run. False if it has done nothing, as no routine takes such operands.
  bool run(const Walk& operands, int64_t begin, int64_t end);

 private:
  const Routine* find(const Routine::Signature& signature);

  const Pointwise::Program& program_;
  std::mutex mutex_;
  std::map<Routine::Signature, std::unique_ptr<Routine>> routines_;
};

}  // namespace meshwright
