#pragma once

#include "shim/recorder/tape/value.h"

// Follows the module calls of each thread, and autograd's way back through them.
namespace meshwright {

// `module` must be interned.
void enter_module(const Module* module);
// Leaves all of this thread's calls but the outermost `depth`. A depth stays right if an interrupt skips a call.
void leave_modules(size_t depth);
size_t module_depth();

// For the op that this thread is recording.
Scope current_scope();
// Whether this process has recorded any op.
bool has_recorded();

// An optimizer takes a step, so the modules of much older ops may be forgotten.
void age_scopes();

}  // namespace meshwright
