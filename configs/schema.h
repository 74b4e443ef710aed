#pragma once

#include <string>

#include "configs/job_config.h"
#include "configs/setting.h"

namespace meshwright {

// Whether `key` is one that holds other keys, as `cluster` and `env` do.
bool is_section(const std::string& key);
// Whether `key` lies under `modules`. A glob holds dots, so only the value tells a module's section from its setting.
bool is_module_key(const std::string& key);
// Throws, naming the nearest valid key, unless `key` is a section or a setting.
void check_key(const std::string& key);
void apply(JobConfig& config, const std::string& key, const Setting& value, const std::string& origin);

// Throws unless it is [USER@]HOST[:PORT], in letters that mean nothing to a shell or to ssh.
void check_host(const std::string& host);

}  // namespace meshwright
