meshwright_library(launch
  SOURCES cli/admin.cpp cli/doctor.cpp provision/calibration.cpp provision/daemon_commands.cpp provision/daemons.cpp
          provision/links.cpp provision/node_connections.cpp provision/reservation.cpp provision/slurm.cpp
          provision/worker_spec.cpp report/job_report.cpp report/progress.cpp report/trace_file.cpp
          supervise/attempt.cpp supervise/embedded_launcher.cpp supervise/file_guard.cpp supervise/job.cpp
          supervise/launch.cpp supervise/overlay.cpp supervise/script_environment.cpp supervise/script_link.cpp
          supervise/script_supervisor.cpp supervise/slow_nodes.cpp supervise/stall_watch.cpp supervise/watch.cpp
          provision/comebacks.cpp supervise/lineup.cpp supervise/pace.cpp
  USES configs client
  PRIVATE nlohmann_json::nlohmann_json PkgConfig::SECCOMP)

add_executable(meshwright cli/main.cpp)
target_link_libraries(meshwright PRIVATE meshwright_launch CLI11::CLI11)
install(TARGETS meshwright DESTINATION meshwright/bin)
