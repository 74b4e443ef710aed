#pragma once

#include "configs/job_config.h"

namespace meshwright {

// Inside an allocation, a job that names no hosts runs on Slurm's: on all of them, unless it gives a count. Says which.
// Throws if this launcher is one of several tasks, each of which would train the whole job.
void adopt_slurm_allocation(JobConfig& config);

}  // namespace meshwright
