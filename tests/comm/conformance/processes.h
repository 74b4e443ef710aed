#pragma once

#include <functional>
#include <string>

#include "base/process.h"
#include "comm/collectives/rendezvous.h"

namespace meshwright {

using Admit = std::function<void(int rank, int ranks, Environment&)>;

// The main function of `PROGRAM RANKS WORD`. It stands in for a daemon: it starts the program again for each rank,
// where `body` gets the word. The exit code is 0 if no rank has thrown.
int run_in_processes(int count, char** words, const std::function<void(Rendezvous&, const std::string& word)>& body,
                     const Admit& admit = {});

}  // namespace meshwright
