# What a daemon knows of them.
meshwright_library(backends SOURCES backends.cpp cpu/probe.cpp cpu/verdicts.cpp cuda/probe.cpp USES control PRIVATE ${CMAKE_DL_LIBS})
target_compile_definitions(meshwright_backends PRIVATE MESHWRIGHT_CUDA_MAJOR=${WORKER_CUDA_MAJOR})

# What must not see PyTorch's headers.
# OpenMP's runtime is the one that libtorch has loaded.
find_package(OpenMP REQUIRED COMPONENTS CXX)
meshwright_library(native
  SOURCES common/backing.cpp common/pool.cpp common/walk.cpp cpu/assembler.cpp cpu/banded_attention.cpp cpu/contest.cpp
          cpu/contraction.cpp cpu/depthwise.cpp cpu/direct.cpp cpu/few_rows.cpp cpu/one_thread.cpp cpu/onednn.cpp cpu/pairs.cpp cpu/pointwise.cpp
          cpu/pointwise_loops.cpp cpu/routines.cpp cpu/tiles.cpp cpu/uniform.cpp cpu/winograd.cpp
  USES ops PRIVATE ${DNNL_LIBRARY})
# How much a compiler inlines into these loops depends on the size of their unit.
set_target_properties(meshwright_native PROPERTIES UNITY_BUILD OFF)
target_link_options(meshwright_native INTERFACE ${OpenMP_CXX_FLAGS})
target_include_directories(meshwright_native SYSTEM PRIVATE ${DNNL_INCLUDE_DIR} ${XBYAK_INCLUDE_DIR})
# Without contraction, a product and a sum round alike on every processor.
target_compile_options(meshwright_native PRIVATE ${OpenMP_CXX_FLAGS} -fno-math-errno -fno-trapping-math -ffp-contract=off)
set_source_files_properties(cpu/depthwise.cpp cpu/few_rows.cpp cpu/tiles.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=fast)
include(CheckLibraryExists)
check_library_exists(mvec _ZGVdN8v_tanhf "" MESHWRIGHT_HAS_VECTOR_MATH)
if(MESHWRIGHT_HAS_VECTOR_MATH AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  target_compile_definitions(meshwright_native PRIVATE MESHWRIGHT_HAS_VECTOR_MATH)
  target_link_libraries(meshwright_native PRIVATE mvec)
endif()

meshwright_library(kernels
  SOURCES common/allocator.cpp common/aten_convolution.cpp common/aten_kernel.cpp common/attention.cpp
          common/attention_by_position.cpp
          common/determinism.cpp common/fused.cpp common/grouped_matmul.cpp common/kernel.cpp
          common/layout_kernels.cpp common/micro_batches.cpp common/packed_attention.cpp
          common/renumbering.cpp common/source_kernels.cpp common/table.cpp common/table_rows.cpp cpu/table_rows.cpp
          common/vocabulary.cpp cpu/aten_matmul.cpp cpu/attention.cpp cpu/fused.cpp cpu/target.cpp cpu/tuned.cpp
          cuda/attention.cpp cuda/formula_kernel.cpp cuda/formula_source.cpp cuda/fused.cpp cuda/fused_attention.cpp
          cuda/moves.cpp cuda/table_rows.cpp cuda/target.cpp
  USES native torch)
# at::parallel_for is inline, and runs on one thread without this.
set_source_files_properties(cpu/fused.cpp cpu/table_rows.cpp cpu/target.cpp PROPERTIES COMPILE_OPTIONS "${OpenMP_CXX_FLAGS}")

if(NOT MESHWRIGHT_HAS_CUDA)
  return()
endif()

set(embedded "")
foreach(header ir/stretch.h kernels/common/philox.h kernels/cuda/common.cuh kernels/cuda/formula.cuh kernels/cuda/moves.cuh
               kernels/cuda/random.cuh kernels/cuda/table_rows.cuh)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/${header})
  file(READ ${PROJECT_SOURCE_DIR}/${header} text)
  string(APPEND embedded "{\"${header}\", R\"header(${text})header\"},\n")
endforeach()
file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/generated/device_headers.inc CONTENT "@embedded@" @ONLY)
meshwright_library(kernel_compiler SOURCES cuda/device/compiler.cpp USES ir PRIVATE meshwright_cuda_headers ${MESHWRIGHT_nvrtc})

meshwright_library(cuda_kernels SOURCES cuda/device/allocator.cpp cuda/device/cuda_gpu.cpp cuda/device/device_memory.cpp
                   cuda/device/driver.cpp USES kernels kernel_compiler torch_cuda)
