# The tape, which needs neither PyTorch nor Python.
meshwright_library(tape
  SOURCES recorder/cut.cpp recorder/runner.cpp recorder/segment.cpp recorder/steps.cpp recorder/tape.cpp recorder/value.cpp
          recorder/block.cpp recorder/module_log.cpp recorder/plan_cache.cpp recorder/undo.cpp recorder/views.cpp
  USES ir client)

python_add_library(_recorder MODULE WITH_SOABI
  recorder/attention.cpp recorder/autocast.cpp recorder/autograd_threads.cpp recorder/block_module.cpp
  recorder/capture.cpp recorder/compiled_block.cpp recorder/cuda_stand_in.cpp recorder/decompositions.cpp
  recorder/generator.cpp recorder/host_op.cpp recorder/inference.cpp recorder/memory_ops.cpp recorder/module.cpp
  recorder/python.cpp recorder/ragged_ops.cpp recorder/random_ops.cpp recorder/record_op.cpp recorder/recorder.cpp
  recorder/refusals.cpp recorder/registration.cpp recorder/runtime.cpp recorder/scope.cpp recorder/selections.cpp
  recorder/storage.cpp recorder/windows.cpp recorder/math_settings.cpp recorder/pinned_memory.cpp recorder/placeholders.cpp
  recorder/real_results.cpp)
target_link_libraries(_recorder PRIVATE meshwright_tape meshwright_torch ${TORCH_ROOT}/lib/libtorch_python.so)
set_target_properties(_recorder PROPERTIES INSTALL_RPATH "$ORIGIN/../torch/lib;${TORCH_ROOT}/lib")

file(CONFIGURE OUTPUT torch_version.txt CONTENT "${TORCH_VERSION} ${WORKER_CUDA_MAJOR}")
install(TARGETS _recorder DESTINATION meshwright)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/examples DESTINATION meshwright PATTERN __pycache__ EXCLUDE)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/configs/clusters DESTINATION meshwright)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/torch_version.txt DESTINATION meshwright)
