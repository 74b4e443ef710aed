#include "worker/op_error.h"

#include <c10/util/Exception.h>

#include "kernels/common/pool.h"

namespace meshwright {

std::string text_of(const std::exception& error) {
  const auto* from_torch = dynamic_cast<const c10::Error*>(&error);
  return from_torch == nullptr ? error.what() : from_torch->what_without_backtrace();
}

wire::ErrorKind kind_of(const std::exception& error) {
  if (dynamic_cast<const c10::IndexError*>(&error) != nullptr) return wire::ErrorKind::Index;
  return dynamic_cast<const OutOfMemory*>(&error) != nullptr ? wire::ErrorKind::Memory : wire::ErrorKind::Other;
}

}  // namespace meshwright
