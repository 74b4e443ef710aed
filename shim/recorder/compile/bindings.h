#pragma once

#include <pybind11/pybind11.h>

namespace meshwright {

// Adds what _captures.py needs to the Python module.
void define_captures(pybind11::module_& module);

}  // namespace meshwright
