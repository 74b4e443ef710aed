# The order of the source folders. Each may include only its own headers and those of the folders before it, and the
# build fails otherwise. docs/internals/architecture.md says what each is for.
set(layers
  base ir ops
  comm/control comm/collectives comm/files comm/transports
  configs
  autoparallel/analysis autoparallel/cost autoparallel/solver autoparallel/search
  planner/graph planner/stages planner/lowering planner/memory planner/verify planner/choosing planner/explain planner
  kernels/common kernels/cpu kernels/cuda kernels/cuda/device kernels
  worker/offload worker/routing worker worker/cpu worker/cuda daemon
  client/dispatch client/recovery client/files client
  launch/report launch/provision launch/supervise launch/cli
  shim/recorder/tape shim/recorder/device shim/recorder/ops shim/recorder/compile shim/recorder/files shim/recorder)

if(NOT CMAKE_SCRIPT_MODE_FILE)
  add_custom_target(layers ALL COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR} -P ${CMAKE_CURRENT_LIST_FILE})
  return()
endif()
cmake_policy(VERSION 3.24)

# A folder that is not listed counts as part of the one that holds it.
function(layer_of file result)
  set(place -1)
  while(place EQUAL -1 AND NOT file STREQUAL "")
    cmake_path(GET file PARENT_PATH file)
    list(FIND layers "${file}" place)
  endwhile()
  set(${result} ${place} PARENT_SCOPE)
endfunction()

set(tops ${layers})
list(TRANSFORM tops REPLACE "/.*" "")
list(REMOVE_DUPLICATES tops)
foreach(top ${tops})
  file(GLOB_RECURSE sources RELATIVE ${ROOT} ${ROOT}/${top}/*.h ${ROOT}/${top}/*.cpp ${ROOT}/${top}/*.cuh)
  foreach(source ${sources})
    layer_of(${source} own)
    file(STRINGS ${ROOT}/${source} headers REGEX "^#include \".*/")
    list(TRANSFORM headers REPLACE "^#include \"([^\"]*)\".*" "\\1")
    foreach(header ${headers})
      layer_of(${header} used)
      if(used GREATER own OR used EQUAL -1)
        message(SEND_ERROR "${source} includes ${header}, whose folder does not come before its own in cmake/layers.cmake.")
      endif()
    endforeach()
  endforeach()
endforeach()
