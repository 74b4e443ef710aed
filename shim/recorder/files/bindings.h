#pragma once

#include <pybind11/pybind11.h>

namespace meshwright {

// What checkpoints, mapped files, loaders on the nodes and JPEG files need of the job.
void define_files(pybind11::module_& module);

}  // namespace meshwright
