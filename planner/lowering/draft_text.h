#pragma once

#include "planner/lowering/draft.h"

namespace meshwright {

// As a plan's, with one list of tasks after all stages. docs/internals/text-forms.md explains it.
std::string to_text(const Draft& draft);
Draft parse_draft(std::string_view text);

}  // namespace meshwright
