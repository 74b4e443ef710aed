#pragma once

#include "launch/supervise/job.h"

// `mw.init` runs this program as its child, with kHolderWord, to own a job as a launcher would. Standard input is a
// pipe that closes when the parent ends, however it does. Standard output gets the script's environment, as NAME=VALUE
// entries that each end in a zero byte, and closes once the workers are ready.
namespace meshwright {

constexpr const char* kEmbeddedWord = "hold-job";

// From now on, this process gets SIGTERM when its standard input closes.
void follow_parent();
// Returns 0 if the job was well until the parent ended.
int hold(EventLoop& loop, const LaunchRequest& request, Job& job);

}  // namespace meshwright
