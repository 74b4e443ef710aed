add_executable(peak peak.cpp)
target_compile_options(peak PRIVATE -O2 -ffp-contract=fast -Wno-psabi)
