#pragma once

#include "base/error.h"

namespace meshwright {

// A peer or the network has failed, and not the plan.
class LinkError : public Error {
 public:
  using Error::Error;
};

template <class... Parts>
[[noreturn]] void fail_link(const Parts&... parts) {
  throw LinkError(concat(parts...));
}

}  // namespace meshwright
