add_executable(conformance conformance/on_cpu.cpp)
target_link_libraries(conformance PRIVATE conformance_suite meshwright_transports meshwright_native)
add_dependencies(conformance meshwright-mpi)

if(VERBS_FOUND)
  add_executable(verbs_tests verbs/device_test.cpp)
  target_link_libraries(verbs_tests PRIVATE meshwright_verbs PkgConfig::VERBS GTest::gmock_main)
  target_link_options(verbs_tests PRIVATE -Wl,--wrap=ibv_reg_mr,--wrap=ibv_reg_mr_iova2)
  add_executable(verbs_replay verbs/replay.cpp)
  target_link_libraries(verbs_replay PRIVATE meshwright_control)
endif()

if(NOT MESHWRIGHT_HAS_CUDA)
  return()
endif()

# The code that several threads share is compiled again, for ThreadSanitizer.
set(watched comm/collectives/mover.cpp comm/collectives/polled_queues.cpp comm/collectives/reduce.cpp
            comm/collectives/route.cpp comm/transports/nccl/communicators.cpp comm/transports/nccl/nccl_library.cpp
            comm/transports/nccl/nccl_queues.cpp ir/region.cpp worker/constant_cache.cpp worker/copies.cpp
            worker/executor.cpp worker/executor_offloading.cpp worker/op_error.cpp
            worker/offload/conveyor.cpp worker/offload/kernels.cpp worker/offload/offloader.cpp
            worker/offload/lazy_rows.cpp worker/offload/recipe.cpp worker/offload/row_cache.cpp
            worker/offload/tiers.cpp worker/offload/foresight.cpp worker/offload/in_place.cpp
            worker/routing/group_router.cpp worker/routing/id_router.cpp worker/routing/router.cpp worker/slot.cpp)
list(TRANSFORM watched PREPEND ${PROJECT_SOURCE_DIR}/)
add_executable(thread_tests ${watched} conformance/suite.cpp doubles/nccl_double.cpp doubles/thread_streams.cpp
                            nccl_test.cpp ../worker/executor_test.cpp)
set_source_files_properties(${PROJECT_SOURCE_DIR}/worker/slot.cpp PROPERTIES COMPILE_DEFINITIONS
                            compute_into=unwatched_compute_into)
target_compile_options(thread_tests PRIVATE -fsanitize=thread -O1 -g1)
target_link_options(thread_tests PRIVATE -fsanitize=thread)
target_link_libraries(thread_tests PRIVATE meshwright_files meshwright_planner meshwright_kernels meshwright_cuda_headers
                                           GTest::gmock_main ${CMAKE_DL_LIBS})
# The back end looks NCCL's functions up by name, and must find the double's.
set_target_properties(thread_tests PROPERTIES ENABLE_EXPORTS ON)
set_source_files_properties(doubles/nccl_double.cpp PROPERTIES COMPILE_OPTIONS -fvisibility=default)
