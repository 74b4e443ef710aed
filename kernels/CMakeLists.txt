# What must not see PyTorch's headers.
# OpenMP's runtime is the one that libtorch has loaded.
find_package(OpenMP REQUIRED COMPONENTS CXX)
meshwright_library(native
  SOURCES backing.cpp pointwise.cpp pointwise_loops.cpp pool.cpp cpu/banded_attention.cpp cpu/contest.cpp
          cpu/contraction.cpp cpu/depthwise.cpp cpu/direct.cpp cpu/one_thread.cpp cpu/onednn.cpp cpu/tiles.cpp
          cpu/uniform.cpp cpu/winograd.cpp
  USES ir PRIVATE ${DNNL_LIBRARY})
# How much a compiler inlines into these loops depends on the size of their unit.
set_target_properties(meshwright_native PROPERTIES UNITY_BUILD OFF)
target_link_options(meshwright_native INTERFACE ${OpenMP_CXX_FLAGS})
target_include_directories(meshwright_native SYSTEM PRIVATE ${DNNL_INCLUDE_DIR})
# Without contraction, a product and a sum round alike on every processor.
target_compile_options(meshwright_native PRIVATE ${OpenMP_CXX_FLAGS} -fno-math-errno -fno-trapping-math -ffp-contract=off)
set_source_files_properties(cpu/tiles.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=fast)
include(CheckLibraryExists)
check_library_exists(mvec _ZGVdN8v_tanhf "" MESHWRIGHT_HAS_VECTOR_MATH)
if(MESHWRIGHT_HAS_VECTOR_MATH AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  target_compile_definitions(meshwright_native PRIVATE MESHWRIGHT_HAS_VECTOR_MATH)
  target_link_libraries(meshwright_native PRIVATE mvec)
endif()

meshwright_library(kernels
  SOURCES allocator.cpp aten_convolution.cpp aten_kernel.cpp aten_matmul.cpp attention.cpp determinism.cpp fused.cpp
          kernel.cpp layout_kernels.cpp probe.cpp random.cpp tuned.cpp turns.cpp vocabulary.cpp gpu/attention.cpp
          gpu/formula_kernel.cpp gpu/formula_source.cpp gpu/fused.cpp gpu/fused_attention.cpp gpu/moves.cpp
  USES ir native torch)
# at::parallel_for is inline, and runs on one thread without this.
set_source_files_properties(fused.cpp random.cpp PROPERTIES COMPILE_OPTIONS "${OpenMP_CXX_FLAGS}")

if(NOT MESHWRIGHT_HAS_CUDA)
  return()
endif()

set(embedded "")
foreach(header ir/stretch.h kernels/philox.h kernels/gpu/common.cuh kernels/gpu/formula.cuh kernels/gpu/moves.cuh
               kernels/gpu/random.cuh)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/${header})
  file(READ ${PROJECT_SOURCE_DIR}/${header} text)
  string(APPEND embedded "{\"${header}\", R\"header(${text})header\"},\n")
endforeach()
file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/generated/device_headers.inc CONTENT "@embedded@" @ONLY)
meshwright_library(kernel_compiler SOURCES cuda/compiler.cpp USES ir PRIVATE meshwright_cuda_headers ${MESHWRIGHT_nvrtc})

meshwright_library(cuda_kernels SOURCES cuda/allocator.cpp cuda/cuda_gpu.cpp cuda/device_memory.cpp cuda/driver.cpp
                   USES kernels kernel_compiler torch_cuda)
