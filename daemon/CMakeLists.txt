meshwright_library(daemon
  SOURCES daemon.cpp gpus.cpp hosted_job.cpp job_log.cpp job_planner.cpp leases.cpp machine.cpp planning_service.cpp
          pmix_server.cpp prober.cpp rdma_ports.cpp snapshot_shelf.cpp state_folder.cpp worker_group.cpp
  USES ir planner control
  PRIVATE PkgConfig::PMIX spdlog::spdlog ${CMAKE_DL_LIBS})
target_compile_definitions(meshwright_daemon PRIVATE MESHWRIGHT_HAS_VERBS=$<BOOL:${VERBS_FOUND}>
                           MESHWRIGHT_CUDA_MAJOR=$<IF:$<BOOL:${MESHWRIGHT_HAS_CUDA}>,${TORCH_CUDA_MAJOR},0>)

add_executable(meshwrightd main.cpp)
target_link_libraries(meshwrightd PRIVATE meshwright_daemon CLI11::CLI11 spdlog::spdlog)
install(TARGETS meshwrightd DESTINATION meshwright/bin)
install(FILES meshwrightd.service DESTINATION meshwright)
