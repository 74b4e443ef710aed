#pragma once

#include <string>
#include <vector>

#include "shim/recorder/value.h"

// What the recorder asks of the interpreter. None of it needs the caller to hold the GIL.
namespace meshwright {

// `framework` lists the folders of PyTorch and Meshwright, and `libraries` those of all installed packages.
void configure_python(void* parameter_class, std::vector<std::string> framework, std::vector<std::string> libraries);

Site current_site();
// Whether a tensor's Python object, which may be null, is an nn.Parameter.
bool is_parameter(void* object);
// After a C++ exception from a Python kernel has been handled.
void clear_python_error();

}  // namespace meshwright
