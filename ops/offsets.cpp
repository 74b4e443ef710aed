#include "ops/offsets.h"

#include "ops/layouts.h"

namespace meshwright {

bool is_offset(const Op& op, size_t arg) {
  static const OpDefinition* const arange = &definition_of(OpName("aten::arange"));
  if (&definition_of(op) == arange) return arg < (op.name.overload().empty() ? 1 : 2);
  return (ops::is<ops::Slice>(op) || ops::is<ops::SliceScatter>(op)) && arg == op.inputs.size() + 1;
}

}  // namespace meshwright
