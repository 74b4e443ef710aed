meshwright_library(worker
  SOURCES calibration.cpp executor.cpp gauge.cpp op_libraries.cpp slot.cpp store.cpp worker.cpp
  USES ir control collectives kernels)

add_executable(meshwright-worker main.cpp)
target_link_libraries(meshwright-worker PRIVATE meshwright_worker)
set_target_properties(meshwright-worker PROPERTIES INSTALL_RPATH "$ORIGIN/../../torch/lib;${TORCH_ROOT}/lib")
install(TARGETS meshwright-worker DESTINATION meshwright/bin)
