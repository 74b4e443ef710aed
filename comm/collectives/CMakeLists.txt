meshwright_library(collectives
  SOURCES mover.cpp mpi_transport.cpp neighbours.cpp pmix_rendezvous.cpp polled_queues.cpp reduce.cpp route.cpp
          verbs/ports.cpp
  USES ir
  PRIVATE MPI::MPI_C PkgConfig::PMIX)
# A GPU worker links neither MPI nor verbs.
set_target_properties(meshwright_collectives PROPERTIES UNITY_BUILD OFF)
target_compile_definitions(meshwright_collectives PRIVATE OMPI_SKIP_MPICXX)
set_source_files_properties(reduce.cpp PROPERTIES COMPILE_OPTIONS -O3)

if(VERBS_FOUND)
  target_sources(meshwright_collectives PRIVATE verbs/connection.cpp verbs/device.cpp verbs/memlock.cpp
                                                verbs/network.cpp verbs/peer.cpp verbs/survey.cpp verbs/transport.cpp)
  target_link_libraries(meshwright_collectives PRIVATE PkgConfig::VERBS)
  target_compile_definitions(meshwright_collectives PUBLIC MESHWRIGHT_WITH_VERBS)
endif()

if(MESHWRIGHT_HAS_CUDA)
  meshwright_library(nccl SOURCES communicators.cpp nccl_library.cpp nccl_queues.cpp USES collectives cuda_headers
                     PRIVATE ${CMAKE_DL_LIBS})
endif()
