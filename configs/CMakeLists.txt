meshwright_library(settings
  SOURCES setting.cpp settings.cpp
  USES ir
  PRIVATE nlohmann_json::nlohmann_json)

meshwright_library(configs
  SOURCES cluster_file.cpp hostfile.cpp job_file.cpp schema.cpp yaml_reader.cpp
  USES settings transports
  PRIVATE PkgConfig::YAML_CPP)
