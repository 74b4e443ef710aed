add_executable(peak peak.cpp)
target_compile_options(peak PRIVATE -O2 -ffp-contract=fast -Wno-psabi)

add_executable(pack pack.cpp)
target_link_libraries(pack PRIVATE meshwright_packing Threads::Threads)
