add_library(conformance_suite STATIC comm/conformance/processes.cpp comm/conformance/suite.cpp)
target_link_libraries(conformance_suite PUBLIC meshwright_collectives)

if(MESHWRIGHT_BUNDLE_GPU_TESTS)
  add_subdirectory(gpu)
  return()
endif()

find_package(GTest REQUIRED)
include(GoogleTest)

add_executable(unit_tests
  autoparallel/refine_test.cpp autoparallel/search_test.cpp autoparallel/solver_test.cpp base/text_test.cpp
  client/journal_test.cpp client/recovery_test.cpp comm/channel_test.cpp comm/files_test.cpp
  comm/reduce_test.cpp comm/route_test.cpp
  comm/shared_inputs_test.cpp comm/verbs/ports_test.cpp configs/cluster_file_test.cpp configs/hostfile_test.cpp
  configs/job_file_test.cpp daemon/leases_test.cpp ir/region_test.cpp ir/sizing_test.cpp
  ir/strides_test.cpp ir/wire_test.cpp
  kernels/direct_test.cpp kernels/pointwise_test.cpp kernels/pool_test.cpp launch/calibration_test.cpp launch/pace_test.cpp launch/worker_spec_test.cpp
  ops/allowed_ops_test.cpp planner/gpu_passes_test.cpp planner/memory_test.cpp planner/packing_test.cpp
  planner/passes_test.cpp planner/planner_test.cpp planner/schedule_test.cpp planner/strategy_cache_test.cpp
  planner/verify_test.cpp shim/plan_cache_test.cpp shim/steps_test.cpp shim/tape_test.cpp)
target_link_libraries(unit_tests PRIVATE meshwright_planner meshwright_collectives meshwright_native meshwright_tape
                                         meshwright_launch meshwright_daemon GTest::gmock_main)
target_compile_definitions(unit_tests PRIVATE MESHWRIGHT_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
gtest_discover_tests(unit_tests DISCOVERY_MODE PRE_TEST)

add_executable(rule_checker ops/rule_checker.cpp)
target_link_libraries(rule_checker PRIVATE meshwright_planner meshwright_worker meshwright_client meshwright_daemon)

add_executable(stand_in_worker launch/stand_in_worker.cpp)
target_link_libraries(stand_in_worker PRIVATE meshwright_files)

# tests/fuzz/test_fuzzers.py builds it again, with Clang's libFuzzer.
add_library(fuzz_targets OBJECT fuzz/targets.cpp)
target_link_libraries(fuzz_targets PRIVATE meshwright_control meshwright_configs)

add_subdirectory(comm)
if(MESHWRIGHT_HAS_CUDA)
  add_subdirectory(gpu)
endif()
