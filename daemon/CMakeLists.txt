meshwright_library(daemon
  SOURCES daemon.cpp hosted_job.cpp machine.cpp planning_service.cpp pmix_server.cpp
  USES ir planner control
  PRIVATE PkgConfig::PMIX spdlog::spdlog)

add_executable(meshwrightd main.cpp)
target_link_libraries(meshwrightd PRIVATE meshwright_daemon CLI11::CLI11 spdlog::spdlog)
install(TARGETS meshwrightd DESTINATION meshwright/bin)
