#pragma once

#include <string>

namespace meshwright {

// From now on, a socket that this process binds to every address gets only those of the interface. OpenMPI has no
// setting for that: it listens everywhere, whichever interface it is told to use.
void listen_only_on(const std::string& interface);

}  // namespace meshwright
