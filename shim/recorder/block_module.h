#pragma once

#include <pybind11/pybind11.h>

namespace meshwright {

// Adds what _blocks.py needs to the Python module.
void define_blocks(pybind11::module_& module);

}  // namespace meshwright
