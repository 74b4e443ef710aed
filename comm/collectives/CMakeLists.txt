meshwright_library(collectives
  SOURCES mover.cpp neighbours.cpp polled_queues.cpp reduce.cpp rendezvous.cpp route.cpp transport.cpp verbs/ports.cpp
  USES ir control)
# A module takes only the objects that it needs.
set_target_properties(meshwright_collectives PROPERTIES UNITY_BUILD OFF)
set_source_files_properties(reduce.cpp PROPERTIES COMPILE_OPTIONS -O3)

# No program links MPI or verbs. A worker loads the one that its job needs.
function(meshwright_transport name source)
  add_library(meshwright-${name} MODULE ${source})
  target_link_libraries(meshwright-${name} PRIVATE ${ARGN})
  set_target_properties(meshwright-${name} PROPERTIES PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
  install(TARGETS meshwright-${name} DESTINATION meshwright/bin)
endfunction()

meshwright_transport(mpi mpi_transport.cpp meshwright_collectives MPI::MPI_C)
target_compile_definitions(meshwright-mpi PRIVATE OMPI_SKIP_MPICXX)
meshwright_rpath(meshwright-mpi ${MPI_C_LIBRARIES})

if(VERBS_FOUND)
  meshwright_library(verbs
    SOURCES verbs/connection.cpp verbs/device.cpp verbs/memlock.cpp verbs/network.cpp verbs/peer.cpp verbs/survey.cpp
            verbs/transport.cpp
    USES collectives PRIVATE PkgConfig::VERBS)
  set_target_properties(meshwright_verbs PROPERTIES UNITY_BUILD OFF)
  meshwright_transport(verbs verbs/module.cpp meshwright_verbs)
  meshwright_rpath(meshwright-verbs ${VERBS_LINK_LIBRARIES})
endif()

if(MESHWRIGHT_HAS_CUDA)
  meshwright_library(nccl SOURCES communicators.cpp nccl_library.cpp nccl_queues.cpp USES collectives cuda_headers
                     PRIVATE ${CMAKE_DL_LIBS})
endif()
