find_package(GTest REQUIRED)
include(GoogleTest)

add_executable(unit_tests
  autoparallel/refine_test.cpp autoparallel/search_test.cpp autoparallel/solver_test.cpp comm/channel_test.cpp
  comm/reduce_test.cpp comm/route_test.cpp configs/job_file_test.cpp ir/region_test.cpp ir/wire_test.cpp
  planner/planner_test.cpp planner/verify_test.cpp)
target_link_libraries(unit_tests PRIVATE meshwright_planner meshwright_collectives meshwright_control
                                         meshwright_configs GTest::gmock_main)

if(MESHWRIGHT_WITH_TORCH)
  target_sources(unit_tests PRIVATE kernels/pool_test.cpp shim/tape_test.cpp)
  target_link_libraries(unit_tests PRIVATE meshwright_native meshwright_tape)

  add_executable(rule_checker autoparallel/rule_checker.cpp)
  target_link_libraries(rule_checker PRIVATE meshwright_planner meshwright_worker)
endif()
gtest_discover_tests(unit_tests DISCOVERY_MODE PRE_TEST)
