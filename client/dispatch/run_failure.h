#pragma once

#include "base/error.h"
#include "client/dispatch/stored.h"
#include "comm/control/message.h"

namespace meshwright {

// A run that the job survives. The workers stand where they stood before it, as if neither it nor any later run had
// been ordered.
class RunFailure : public Error {
 public:
  // For a run that no plan has room for. It is the one that was being ordered, and has not begun.
  explicit RunFailure(const std::string& text) : Error(text) {}
  explicit RunFailure(const wire::FailureT& of_op)
      : Error(of_op.text), kind(of_op.kind), run(of_op.run), origin(of_op.origin) {}

  bool is_refusal() const { return run < 0; }

  wire::ErrorKind kind = wire::ErrorKind::Memory;
  int64_t run = -1;
  int origin = -1;
  std::map<Handle, Upload> uploads;  // Those that went with the runs that are void now.
};

}  // namespace meshwright
