# The system libraries. scripts/packages.txt names their Debian packages.
find_package(Threads REQUIRED)
find_package(OpenSSL 1.1.1 REQUIRED)
find_package(Boost 1.74 CONFIG REQUIRED)
find_package(CLI11 REQUIRED)
find_package(spdlog REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(MPI REQUIRED COMPONENTS C)
find_package(PkgConfig REQUIRED)
pkg_check_modules(PMIX REQUIRED pmix)
pkg_check_modules(SECCOMP REQUIRED IMPORTED_TARGET libseccomp>=2.5)
pkg_check_modules(TURBOJPEG REQUIRED IMPORTED_TARGET libturbojpeg)
pkg_check_modules(YAML_CPP REQUIRED IMPORTED_TARGET yaml-cpp)
# Optional. ibv_query_gid_table came with this version, which is rdma-core 32.
pkg_check_modules(VERBS IMPORTED_TARGET libibverbs>=1.11)

# These two are found by hand: oneDNN's package file demands OpenCL's headers, and the name of FlatBuffers' varies.
find_path(DNNL_INCLUDE_DIR oneapi/dnnl/dnnl.hpp REQUIRED NO_CMAKE_PATH)
find_library(DNNL_LIBRARY dnnl REQUIRED)
find_path(FLATBUFFERS_INCLUDE_DIR flatbuffers/flatbuffers.h REQUIRED)
find_program(FLATC flatc REQUIRED)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  find_path(XBYAK_INCLUDE_DIR xbyak/xbyak.h REQUIRED NO_CMAKE_PATH)
endif()
