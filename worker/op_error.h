#pragma once

#include "comm/control/message.h"
#include "ir/graph.h"

namespace meshwright {

// An op that failed, and the recorded call that it came from.
class OpError : public Error {
 public:
  OpError(const std::string& text, int call, wire::ErrorKind mishap) : Error(text), origin(call), kind(mishap) {}
  int origin;
  wire::ErrorKind kind;
};

// Without PyTorch's backtrace.
std::string text_of(const std::exception& error);
wire::ErrorKind kind_of(const std::exception& error);

// Throws the op's error, or that of the member at fault.
[[noreturn]] void blame(const Op& op, const std::exception_ptr& cause);

// Whatever the body throws becomes the op's error.
template <class Body>
void blaming(const Op& op, Body body) {
  try {
    body();
  } catch (const std::exception&) {
    blame(op, std::current_exception());
  }
}

}  // namespace meshwright
