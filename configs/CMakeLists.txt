meshwright_library(configs
  SOURCES cluster_file.cpp hostfile.cpp job_file.cpp schema.cpp setting.cpp yaml_reader.cpp
  USES ir
  PRIVATE PkgConfig::YAML_CPP)
