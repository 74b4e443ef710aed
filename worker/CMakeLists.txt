meshwright_library(offload
  SOURCES offload/conveyor.cpp offload/foresight.cpp offload/in_place.cpp offload/kernels.cpp offload/lazy_rows.cpp offload/offloader.cpp offload/recipe.cpp
          offload/row_cache.cpp offload/tiers.cpp
  USES collectives files kernels)

meshwright_library(worker
  SOURCES activity.cpp calibration.cpp constant_cache.cpp copies.cpp executor.cpp executor_offloading.cpp
          inbox.cpp lazy_filling.cpp op_error.cpp file_reader.cpp file_writer.cpp
          listening.cpp loaded_plans.cpp look_ahead.cpp op_libraries.cpp routing/group_router.cpp routing/id_router.cpp routing/router.cpp saver.cpp scratch_measurement.cpp serve.cpp slot.cpp store.cpp
          tracer.cpp waiting_time.cpp worker.cpp cpu/backend.cpp
  USES collectives files transports settings kernels offload)
target_link_options(meshwright_worker INTERFACE LINKER:--export-dynamic-symbol=bind)

function(meshwright_worker_program name source library)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE ${library})
  # NVRTC opens its builtins by name. An RPATH holds for that too, and a RUNPATH does not.
  target_link_options(${name} PRIVATE LINKER:--disable-new-dtags)
  # conda-forge's PyTorch brings a newer C++ runtime than the compiler's.
  target_link_options(${name} PRIVATE LINKER:--allow-shlib-undefined)
  set_target_properties(${name} PROPERTIES INSTALL_RPATH "$ORIGIN/../../torch/lib;${TORCH_ROOT}/lib;${ARGN}")
  meshwright_rpath(${name} ${DNNL_LIBRARY})
  install(TARGETS ${name} DESTINATION meshwright/bin)
endfunction()

meshwright_worker_program(meshwright-worker cpu/main.cpp meshwright_worker)

# A program of its own, so that a CPU worker loads none of CUDA's libraries.
if(MESHWRIGHT_HAS_CUDA)
  meshwright_library(cuda_worker SOURCES cuda/backend.cpp cuda/streams.cpp USES worker cuda_kernels nccl)
  meshwright_worker_program(meshwright-cuda-worker cuda/main.cpp meshwright_cuda_worker ${MESHWRIGHT_CUDA_RPATH})
endif()
