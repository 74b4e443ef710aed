#pragma once

#include "base/process.h"
#include "configs/job_config.h"

// The commands that start a daemon for one job. No secret is among their words.
namespace meshwright {

Command local_command(const JobConfig& config, const std::filesystem::path& secret_file);
// The host is [USER@]NAME.
Command ssh_command(const JobConfig& config, const std::string& host);
Command srun_command(const JobConfig& config, const std::string& host);

// One word for a POSIX shell, whatever it holds.
std::string shell_word(const std::string& text);

}  // namespace meshwright
