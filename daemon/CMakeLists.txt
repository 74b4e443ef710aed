meshwright_library(daemon
  SOURCES daemon.cpp fan_out.cpp hosted_job.cpp job_log.cpp job_planner.cpp leases.cpp loader.cpp planning_service.cpp
          prober.cpp shelf.cpp worker_group.cpp
  USES planner files backends transports settings
  PRIVATE spdlog::spdlog)

add_executable(meshwrightd main.cpp)
# The planner makes and drops many small objects, and takes over half as long again on the C library's malloc.
target_link_libraries(meshwrightd PRIVATE meshwright_daemon CLI11::CLI11 PkgConfig::TCMALLOC spdlog::spdlog)
meshwright_rpath(meshwrightd ${PMIX_LINK_LIBRARIES})
install(TARGETS meshwrightd DESTINATION meshwright/bin)
install(FILES meshwrightd.service DESTINATION meshwright)
