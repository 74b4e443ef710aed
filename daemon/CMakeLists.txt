meshwright_library(daemon
  SOURCES daemon.cpp gpus.cpp hosted_job.cpp job_log.cpp job_planner.cpp leases.cpp machine.cpp planning_service.cpp
          pmix_server.cpp prober.cpp rdma_ports.cpp snapshot_shelf.cpp state_folder.cpp worker_group.cpp
  USES ir planner control
  PRIVATE spdlog::spdlog ${CMAKE_DL_LIBS})
# Its folder may hold other versions of our other libraries' headers.
list(TRANSFORM PMIX_INCLUDE_DIRS PREPEND -isystem OUTPUT_VARIABLE pmix_options)
set_source_files_properties(pmix_server.cpp PROPERTIES COMPILE_OPTIONS "${pmix_options}")
target_compile_definitions(meshwright_daemon PRIVATE MESHWRIGHT_HAS_VERBS=$<BOOL:${VERBS_FOUND}>
                           MESHWRIGHT_CUDA_MAJOR=${WORKER_CUDA_MAJOR})

add_executable(meshwrightd main.cpp)
target_link_libraries(meshwrightd PRIVATE meshwright_daemon CLI11::CLI11 spdlog::spdlog)
meshwright_rpath(meshwrightd ${PMIX_LINK_LIBRARIES})
install(TARGETS meshwrightd DESTINATION meshwright/bin)
install(FILES meshwrightd.service DESTINATION meshwright)
