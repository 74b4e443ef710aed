#pragma once

#include <cstdint>

// What a worker answers in place of an op's scratch bytes, if it could not measure them.
namespace meshwright::scratch_answers {

constexpr int64_t kRefusesZeros = -1;
// The memory limit stopped it.
constexpr int64_t kNoRoom = -2;
constexpr int64_t at_least(int64_t bytes) { return kNoRoom - bytes; }
constexpr int64_t least_bytes_in(int64_t answer) { return kNoRoom - answer; }

}  // namespace meshwright::scratch_answers
