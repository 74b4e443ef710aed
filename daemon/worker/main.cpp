#include <c10/core/InferenceMode.h>
#include <fcntl.h>
#include <unistd.h>

#include <iostream>

#include "daemon/worker/worker.h"
#include "kernels/allocator.h"

namespace meshwright {
namespace {

// Never returns. After a failure the worker stays until its daemon ends it, or its peers would fail in turn and
// hide the cause.
[[noreturn]] void serve(const WorkerLink& link) {
  Pool& pool = install_allocator();
  const c10::InferenceMode no_autograd;
  std::optional<Worker> worker;
  std::optional<Message> message;
  int rank = -1;
  wire::FailureT failure;
  try {
    auto allocate = [&](const Message& head, size_t size) {
      return worker ? worker->allocate_payload(head, size) : Blob::allocate(size);
    };
    while ((message = link.receive(allocate))) {
      if (const auto* settings = message->as<wire::ConfigureT>()) {
        rank = message->rank();
        worker.emplace(link, pool, rank, *settings);
      } else {
        worker.value().handle(*message);
      }
      message.reset();
    }
    std::_Exit(0);
  } catch (const OpError& error) {
    failure = failure_of(error.what());
    failure.run = message->as<wire::RunT>()->run;
    failure.origin = error.origin;
  } catch (const std::exception& error) {
    failure = failure_of(error.what());
    std::this_thread::sleep_for(std::chrono::seconds(1));  // If a peer has died, that news should come first.
  }
  link.send(Message(failure, rank));
  for (;;) pause();
}

}  // namespace
}  // namespace meshwright

int main() {
  if (fcntl(meshwright::kWorkerDescriptor, F_SETFD, FD_CLOEXEC) != 0) {
    std::cerr << "meshwright-worker is started by meshwrightd, not by hand\n";
    return 2;
  }
  meshwright::serve(meshwright::WorkerLink(meshwright::Descriptor(meshwright::kWorkerDescriptor)));
}
