# Defines meshwright_torch from the PyTorch of the Python in use. TorchConfig.cmake is passed over, because for a CUDA
# build of PyTorch it demands the CUDA toolkit, which nothing here needs. TORCH_CUDA_MAJOR is 0 for any other build.
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(
  COMMAND ${CMAKE_COMMAND} -E env TORCH_DEVICE_BACKEND_AUTOLOAD=0 ${Python_EXECUTABLE} -c
          "import torch; print(torch.__path__[0], torch.__version__, torch.version.cuda, sep=';', end='')"
  OUTPUT_VARIABLE torch_facts
  RESULT_VARIABLE torch_missing)
if(torch_missing)
  message(FATAL_ERROR "Meshwright builds against your own PyTorch, which ${Python_EXECUTABLE} cannot import. "
                      "Install it first, then use `pip install --no-build-isolation`.")
endif()
list(GET torch_facts 0 TORCH_ROOT)
list(GET torch_facts 1 TORCH_VERSION)
list(GET torch_facts 2 torch_cuda)
string(REGEX MATCH "^[0-9]*" TORCH_CUDA_MAJOR "0${torch_cuda}")
math(EXPR TORCH_CUDA_MAJOR "${TORCH_CUDA_MAJOR}")
if(TORCH_VERSION VERSION_LESS 2.11)
  message(FATAL_ERROR "Meshwright needs PyTorch 2.11 or newer, but found ${TORCH_VERSION}.")
endif()

# conda-forge keeps the headers in the environment's own folder.
find_path(TORCH_INCLUDE_DIR ATen/ATen.h PATHS ${TORCH_ROOT}/include ${TORCH_ROOT}/../../../../include
          NO_DEFAULT_PATH NO_CACHE REQUIRED)
add_library(meshwright_torch INTERFACE)
target_include_directories(meshwright_torch SYSTEM INTERFACE ${TORCH_INCLUDE_DIR}
                                                             ${TORCH_INCLUDE_DIR}/torch/csrc/api/include)
target_link_libraries(meshwright_torch INTERFACE ${TORCH_ROOT}/lib/libtorch_cpu.so ${TORCH_ROOT}/lib/libc10.so)
