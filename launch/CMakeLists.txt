meshwright_library(client
  SOURCES client/dispatcher.cpp client/history.cpp client/holdings.cpp client/journal.cpp client/order.cpp client/pieces.cpp
          client/session.cpp client/snapshot.cpp client/spool.cpp client/uplink.cpp roster.cpp ticket.cpp
  USES ir control)

meshwright_library(launch
  SOURCES admin.cpp attempt.cpp calibration.cpp crew.cpp daemon_commands.cpp daemons.cpp doctor.cpp file_guard.cpp fleet.cpp holder.cpp job.cpp
          keeper.cpp launch.cpp ledger.cpp links.cpp overlay.cpp progress.cpp reservation.cpp script_environment.cpp script_link.cpp
          slurm.cpp stall_watch.cpp trace_file.cpp watch.cpp
  USES ir control configs client
  PRIVATE nlohmann_json::nlohmann_json PkgConfig::SECCOMP)

add_executable(meshwright main.cpp)
target_link_libraries(meshwright PRIVATE meshwright_launch CLI11::CLI11)
install(TARGETS meshwright DESTINATION meshwright/bin)
