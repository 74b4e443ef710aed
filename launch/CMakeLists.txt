meshwright_library(launch
  SOURCES calibration.cpp connections.cpp crew.cpp holder.cpp holdings.cpp job.cpp keeper.cpp launch.cpp ledger.cpp
          local_daemons.cpp script_environment.cpp session.cpp ticket.cpp watch.cpp
  USES ir control configs
  PRIVATE nlohmann_json::nlohmann_json)

add_executable(meshwright main.cpp)
target_link_libraries(meshwright PRIVATE meshwright_launch CLI11::CLI11)
install(TARGETS meshwright DESTINATION meshwright/bin)
