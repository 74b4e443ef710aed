meshwright_library(configs SOURCES schema.cpp yaml_reader.cpp USES ir PRIVATE PkgConfig::YAML_CPP)
