#include "comm/transports/mpi/neighbours.h"

#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <span>

#include "base/error.h"

namespace meshwright {
namespace {

// Processes that agree on this mean the same by a process's number.
std::string numbering() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  std::error_code missing;
  return boot + std::filesystem::read_symlink("/proc/self/ns/pid", missing).string() + ' ';
}

bool is_running(int process) {
  const std::string status = concat(std::ifstream(concat("/proc/", process, "/stat")).rdbuf());
  const size_t name_end = status.rfind(") ");
  return name_end != std::string::npos && status[name_end + 2] != 'Z';
}

}  // namespace

Neighbours::Neighbours(Rendezvous& rendezvous) {
  const std::string here = numbering();
  const std::string own = concat(here, getpid());
  const auto bytes = std::as_bytes(std::span(own));
  for (const Rendezvous::Note& note : rendezvous.share({bytes.begin(), bytes.end()})) {
    const std::string text(reinterpret_cast<const char*>(note.data()), note.size());
    const int process = text.starts_with(here) ? std::stoi(text.substr(here.size())) : 0;
    processes_.push_back(is_running(process) ? process : 0);
  }
}

bool Neighbours::has_ended(int rank) const { return processes_.at(rank) != 0 && !is_running(processes_[rank]); }

}  // namespace meshwright
