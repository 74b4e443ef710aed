// A stand-in for libnccl between the threads of one process, on ThreadStreams. It takes every liberty that NCCL's
// documentation allows, so that code which counts on more hangs or gets a wrong result:
//
// - A call on a communicator that does not block only reaches its stream at some later poll.
// - A group that is the first to use a connection does not reach its stream before the other end has issued its own.
// - A communicator's groups run in the order of their issue, whatever their streams.
// - Nothing is buffered: a group holds up its stream until each of its peers is running the matching one.
// - A group whose peer has gone waits until its communicator is aborted.
//
// What the documentation forbids fails the call, and is noted.
#pragma once

#include <string>
#include <vector>

namespace meshwright {

// The broken rules since the last call.
std::vector<std::string> take_nccl_violations();

}  // namespace meshwright
