add_executable(peak peak.cpp)
target_compile_options(peak PRIVATE -O2 -ffp-contract=fast -Wno-psabi)

find_package(ZLIB REQUIRED)
add_executable(solve solve.cpp solve_instance.cpp solve_json.cpp)
target_link_libraries(solve PRIVATE meshwright_solver Threads::Threads ZLIB::ZLIB)

add_executable(pack pack.cpp)
target_link_libraries(pack PRIVATE meshwright_packing Threads::Threads)
