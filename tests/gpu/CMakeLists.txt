add_library(fake_driver SHARED fake_driver.cpp)
set_target_properties(fake_driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1
                                             LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/fake_driver)

if(MESHWRIGHT_HAS_CUDA)
  add_library(dry_gpu MODULE dry_gpu.cpp)
  target_link_libraries(dry_gpu PRIVATE meshwright_worker meshwright_kernel_compiler)
  set_target_properties(dry_gpu PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

  target_sources(unit_tests PRIVATE compiler_test.cpp)
  target_link_libraries(unit_tests PRIVATE meshwright_kernel_compiler)
endif()
