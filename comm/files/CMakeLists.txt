meshwright_library(files
  SOURCES data_roots.cpp file_leases.cpp jpeg.cpp parts.cpp remote_files.cpp shelf_files.cpp user_file.cpp
  USES control
  PRIVATE OpenSSL::Crypto PkgConfig::TURBOJPEG)
