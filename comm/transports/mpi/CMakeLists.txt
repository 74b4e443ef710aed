meshwright_library(mpi_probe SOURCES pmix_server.cpp probe.cpp USES control)
# Its folder may hold other versions of our other libraries' headers.
list(TRANSFORM PMIX_INCLUDE_DIRS PREPEND -isystem OUTPUT_VARIABLE pmix_options)
set_source_files_properties(pmix_server.cpp PROPERTIES COMPILE_OPTIONS "${pmix_options}")

meshwright_module(mpi "neighbours.cpp;transport.cpp" meshwright_collectives MPI::MPI_C)
target_compile_definitions(meshwright-mpi PRIVATE OMPI_SKIP_MPICXX)
meshwright_rpath(meshwright-mpi ${MPI_C_LIBRARIES})
