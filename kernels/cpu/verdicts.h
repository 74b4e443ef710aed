#pragma once

#include <filesystem>

#include "base/descriptor.h"
#include "base/user_folders.h"

// Where the choices among kernels are kept. Each is a symbolic link to the winner's name.
namespace meshwright::verdicts {

// The name stands under this if the machine was busy while the kernels were timed.
constexpr const char* kDoubtful = "doubtful";

// Empty if the user has no cache.
inline std::filesystem::path folder() { return cache_folder().empty() ? "" : cache_folder() / "choices"; }

// For a job's whole life, in which no verdict changes. If no other job holds them, it first drops the doubtful ones
// that are an hour old, so that they are timed again.
Descriptor hold();

}  // namespace meshwright::verdicts
