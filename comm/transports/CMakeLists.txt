# Each has a folder, with a library FOLDER_probe that defines FOLDER_transport(). A job prefers the earlier ones.
set(transports mpi nccl verbs)

# No program links MPI or verbs. A worker loads the one that its job needs.
function(meshwright_module name source)
  add_library(meshwright-${name} MODULE ${source})
  target_link_libraries(meshwright-${name} PRIVATE ${ARGN})
  set_target_properties(meshwright-${name} PROPERTIES PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
  install(TARGETS meshwright-${name} DESTINATION meshwright/bin)
endfunction()

set(listed "")
foreach(folder ${transports})
  add_subdirectory(${folder})
  string(APPEND listed "MESHWRIGHT_TRANSPORT(${folder})\n")
endforeach()
file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/generated/transports.inc CONTENT "${listed}")
list(TRANSFORM transports APPEND _probe)
meshwright_library(transports SOURCES table.cpp USES ${transports})
