cmake_minimum_required(VERSION 3.24)
project(meshwright VERSION 0.1.0 LANGUAGES C CXX)

option(MESHWRIGHT_BUILD_TESTS "Build the C++ tests and the benchmark programs" OFF)
option(MESHWRIGHT_BUNDLE_GPU_TESTS "Build only the programs of the GPU tests, and install them too" OFF)
option(MESHWRIGHT_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)

# Most of a source's time goes on its headers, so several of a target's are compiled as one unit.
option(CMAKE_UNITY_BUILD "Compile several sources at once" ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 9)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
# libtorch carries its own oneDNN and fmt. Hidden symbols keep ours from standing in for them.
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers)
if(MESHWRIGHT_SANITIZE)
  set(CMAKE_CXX_FLAGS_RELEASE "-O1 -g1")
  # The instrumented code sets off false warnings in the standard library.
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -w)
  # UBSan's checks of pointers would triple the time to compile, and ASan finds most of what they would.
  add_compile_options(-fno-sanitize=null,alignment,pointer-overflow,object-size,vptr
                      $<$<CXX_COMPILER_ID:GNU>:--param=asan-instrumentation-with-call-threshold=0>)
  add_link_options(-fsanitize=address,undefined)
endif()

find_program(CCACHE ccache)
if(CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  # With relative paths, one checkout's objects serve another.
  set(CMAKE_CXX_COMPILER_LAUNCHER env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} ${CCACHE})
endif()

include(cmake/dependencies.cmake)
include(cmake/targets.cmake)
include(cmake/torch.cmake)
include(cmake/cuda.cmake)

include(cmake/layers.cmake)

foreach(folder base ir ops comm/control comm/collectives comm/files comm/transports configs autoparallel planner kernels
               worker daemon client launch shim)
  add_subdirectory(${folder})
endforeach()

if(MESHWRIGHT_BUNDLE_GPU_TESTS)
  add_subdirectory(tests)
elseif(MESHWRIGHT_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(bench)
endif()
