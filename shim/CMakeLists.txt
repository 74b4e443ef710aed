# The tape, which needs neither PyTorch nor Python.
meshwright_library(tape
  SOURCES recorder/tape/capture.cpp recorder/tape/cut.cpp recorder/tape/families.cpp
          recorder/tape/module_log.cpp recorder/tape/plan_cache.cpp
          recorder/tape/runner.cpp recorder/tape/segment.cpp recorder/tape/slice_log.cpp
          recorder/tape/steps.cpp recorder/tape/tape.cpp
          recorder/tape/undo.cpp recorder/tape/value.cpp recorder/tape/views.cpp
  USES client)

python_add_library(_recorder MODULE WITH_SOABI
  recorder/compile/bindings.cpp recorder/compile/compiled_capture.cpp recorder/device/arguments.cpp
  recorder/device/autograd_threads.cpp recorder/device/cuda_stand_in.cpp recorder/device/generator.cpp
  recorder/device/host_copy.cpp recorder/device/math_settings.cpp recorder/device/pinned_memory.cpp
  recorder/device/placeholders.cpp recorder/device/python.cpp recorder/device/recorder.cpp recorder/device/runtime.cpp
  recorder/device/scope.cpp recorder/device/storage.cpp recorder/device/windows.cpp recorder/module.cpp
  recorder/ops/attention.cpp recorder/ops/autocast.cpp recorder/ops/decompositions.cpp recorder/ops/host_op.cpp
  recorder/ops/recurrent.cpp
  recorder/ops/inference.cpp recorder/ops/memory_ops.cpp recorder/ops/ragged_ops.cpp recorder/ops/random_ops.cpp
  recorder/ops/real_results.cpp recorder/ops/record_op.cpp recorder/ops/refusals.cpp recorder/ops/registration.cpp
  recorder/ops/selections.cpp recorder/ops/sparse.cpp recorder/device/mapped_files.cpp recorder/files/bindings.cpp)
target_link_libraries(_recorder PRIVATE meshwright_tape meshwright_torch ${TORCH_ROOT}/lib/libtorch_python.so)
set_target_properties(_recorder PROPERTIES INSTALL_RPATH "$ORIGIN/../torch/lib;${TORCH_ROOT}/lib")

file(CONFIGURE OUTPUT torch_version.txt CONTENT "${TORCH_VERSION} ${WORKER_CUDA_MAJOR}")
install(TARGETS _recorder DESTINATION meshwright)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/examples DESTINATION meshwright PATTERN __pycache__ EXCLUDE)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/configs/clusters DESTINATION meshwright)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/torch_version.txt DESTINATION meshwright)
