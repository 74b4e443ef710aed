meshwright_library(nccl_probe SOURCES probe.cpp USES control)

if(MESHWRIGHT_HAS_CUDA)
  meshwright_library(nccl SOURCES communicators.cpp nccl_library.cpp nccl_queues.cpp USES collectives cuda_headers
                     PRIVATE ${CMAKE_DL_LIBS})
endif()
