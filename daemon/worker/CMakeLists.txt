meshwright_library(worker
  SOURCES activity.cpp calibration.cpp constant_keeper.cpp cpu_backend.cpp executor.cpp gauge.cpp listening.cpp
          loaded_plans.cpp op_libraries.cpp saver.cpp serve.cpp slot.cpp store.cpp tracer.cpp worker.cpp
  USES ir control collectives kernels)
target_link_options(meshwright_worker INTERFACE LINKER:--export-dynamic-symbol=bind)
# It would bring MPI into the GPU worker.
set_source_files_properties(cpu_backend.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

add_executable(meshwright-worker main.cpp)
target_link_libraries(meshwright-worker PRIVATE meshwright_worker)
set(torch_rpath "$ORIGIN/../../torch/lib;${TORCH_ROOT}/lib")
set_target_properties(meshwright-worker PROPERTIES INSTALL_RPATH "${torch_rpath}")
install(TARGETS meshwright-worker DESTINATION meshwright/bin)

# A program of its own, so that a CPU worker loads none of CUDA's libraries.
if(MESHWRIGHT_HAS_CUDA)
  meshwright_library(cuda_worker SOURCES cuda/backend.cpp cuda/streams.cpp USES worker cuda_kernels nccl)
  add_executable(meshwright-cuda-worker cuda/main.cpp)
  target_link_libraries(meshwright-cuda-worker PRIVATE meshwright_cuda_worker)
  set_target_properties(meshwright-cuda-worker PROPERTIES INSTALL_RPATH "${torch_rpath};${MESHWRIGHT_CUDA_RPATH}")
  install(TARGETS meshwright-cuda-worker DESTINATION meshwright/bin)
endif()
