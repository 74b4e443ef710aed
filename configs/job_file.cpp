#include "base/error.h"
#include "configs/schema.h"
#include "configs/yaml_reader.h"

namespace meshwright {
namespace {

Schema schema_for(JobConfig& config) {
  auto classify = [](const std::string& key) {
    check_key(key);
    if (is_section(key)) return Schema::Holds::kKeys;
    return is_module_key(key) ? Schema::Holds::kEither : Schema::Holds::kValue;
  };
  return {"job file", "script: train.py", classify,
          [&config](const std::string& key, const Setting& value, const std::string& origin) {
            apply(config, key, value, origin);
          }};
}

}  // namespace

JobConfig read_job_file(const std::filesystem::path& file) {
  JobConfig config;
  read_yaml_file(file, schema_for(config));
  if (!config.script.empty()) config.script = file.parent_path() / config.script;
  return config;
}

void set_key(JobConfig& config, const std::string& key, const std::string& value, const std::string& origin) {
  if (!key.starts_with("env.") && (value.starts_with('{') || (value.starts_with('[') && value.ends_with(']')))) {
    return read_yaml_value(key, value, origin, schema_for(config));
  }
  try {
    apply(config, key, value, origin);
  } catch (const Error& error) {
    fail(origin, ": ", error.what());
  }
}

}  // namespace meshwright
