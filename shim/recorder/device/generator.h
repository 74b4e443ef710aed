#pragma once

#include <ATen/core/Generator.h>

#include <optional>

namespace meshwright {

// A mesh generator is a seed and a count of the random ops recorded since. Each op gets a key made from the two.
at::Generator new_generator();
// The Python package makes the default one, and keeps it to seed it.
const at::Generator& default_generator();
void set_default_generator(const at::Generator& generator);

// Advances `generator`, or the default one. A CPU generator will do too.
int64_t next_random_key(const std::optional<at::Generator>& generator);

}  // namespace meshwright
