#pragma once

#include <string>
#include <vector>

#include "shim/recorder/tape/value.h"

// What the recorder asks of the interpreter. None of it needs the caller to hold the GIL.
namespace meshwright {

// `framework` lists the folders of PyTorch and Meshwright, and `libraries` those of all installed packages.
void configure_python(void* parameter_class, std::vector<std::string> framework, std::vector<std::string> libraries);

Site current_site();
// A compiled graph's ops have no frames of their own. These are the frames, innermost first, that this thread's next
// ops had when they were traced. They count as lying inside its real ones.
void set_traced_frames(const std::vector<std::pair<std::string, int>>& frames);
// As far as those frames tell.
Site traced_site();
// Whether a tensor's Python object, which may be null, is an nn.Parameter.
bool is_parameter(void* object);
// Call it while handling an exception that a Python kernel may have raised. It throws a KeyboardInterrupt on.
void dismiss_error(const std::exception& error);
// Throws the script's exception for a run that has failed. First, optimizers forget the steps that began at the node
// `undone` or later.
[[noreturn]] void raise_failure(wire::ErrorKind kind, const char* text, std::optional<int64_t> undone);

// Runs the handlers of the signals that have arrived, and throws what they raise.
void handle_signals();

}  // namespace meshwright
