add_subdirectory(host)

add_executable(cuda_conformance ../comm/conformance/on_gpu.cpp)
target_link_libraries(cuda_conformance PRIVATE conformance_suite meshwright_cuda_worker)

if(MESHWRIGHT_BUNDLE_GPU_TESTS)
  target_link_options(cuda_conformance PRIVATE LINKER:--disable-new-dtags)
  set_target_properties(cuda_conformance PROPERTIES INSTALL_RPATH "$ORIGIN/../../torch/lib")
  install(TARGETS cuda_conformance DESTINATION meshwright/bin)
  install(TARGETS host_driver host_aten host_switch DESTINATION meshwright/bin/host_gpu)
  return()
endif()

add_library(dry_gpu MODULE dry_gpu.cpp recording.cpp)
target_link_libraries(dry_gpu PRIVATE meshwright_worker meshwright_kernel_compiler)
set_target_properties(dry_gpu PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

add_executable(sanitized_kernels sanitized_kernels.cpp recording.cpp)
target_link_libraries(sanitized_kernels PRIVATE meshwright_worker meshwright_kernel_compiler
                                                $<LINK_LIBRARY:WHOLE_ARCHIVE,host_kernels>)
# It calls NVRTC only by way of the host GPU.
target_link_options(sanitized_kernels PRIVATE -fsanitize=address,undefined LINKER:--no-as-needed,--disable-new-dtags)

target_sources(unit_tests PRIVATE compiler_test.cpp)
target_link_libraries(unit_tests PRIVATE meshwright_kernel_compiler)
