#include "worker/op_error.h"

#include <c10/util/Exception.h>

#include "kernels/common/pool.h"

#include "kernels/common/batched.h"

namespace meshwright {

std::string text_of(const std::exception& error) {
  const auto* from_torch = dynamic_cast<const c10::Error*>(&error);
  return from_torch == nullptr ? error.what() : from_torch->what_without_backtrace();
}

wire::ErrorKind kind_of(const std::exception& error) {
  if (dynamic_cast<const c10::IndexError*>(&error) != nullptr) return wire::ErrorKind::Index;
  return dynamic_cast<const OutOfMemory*>(&error) != nullptr ? wire::ErrorKind::Memory : wire::ErrorKind::Other;
}

void blame(const Op& op, const std::exception_ptr& cause) {
  try {
    std::rethrow_exception(cause);
  } catch (const MemberError& error) {
    blame(ops::Batched{{op}}.members().at(error.member), error.cause);
  } catch (const std::exception& error) {
    throw OpError(concat(op.name, " failed: ", text_of(error)), op.origin, kind_of(error));
  }
}

}  // namespace meshwright
