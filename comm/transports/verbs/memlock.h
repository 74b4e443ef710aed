// A device works only on pinned pages, which count against the process's memlock limit.
#pragma once

#include <cstddef>

namespace meshwright::verbs {

// To the hard limit, which takes no privilege.
void raise_memlock_limit();
size_t pinned_bytes();
// Throws for a verb that had to pin about `bytes` and failed with that errno. Names the limit if it was the cause.
[[noreturn]] void fail_to_pin(int code, size_t bytes, const char* what);

}  // namespace meshwright::verbs
