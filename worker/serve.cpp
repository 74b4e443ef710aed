#include "worker/serve.h"

#include <c10/core/InferenceMode.h>
#include <fcntl.h>
#include <unistd.h>

#include <iostream>

#include "worker/listening.h"
#include "worker/worker.h"

namespace meshwright {
namespace {

using Open = std::unique_ptr<Backend> (*)(int, const wire::ConfigureT&);

// After a failure the worker stays until its daemon ends it, or its peers would fail in turn and hide the cause.
[[noreturn]] void serve_daemon(const WorkerLink& link, Open open) {
  const c10::InferenceMode no_autograd;
  Activity activity(link);
  Inbox inbox(link);
  std::optional<Worker> worker;
  std::optional<Message> message;
  int rank = -1;
  wire::FailureT failure;
  try {
    auto allocate = [&](const Message& head, size_t size) {
      return worker ? worker->allocate_payload(head, size) : Blob::allocate(size);
    };
    while ((message = inbox.take(allocate))) {
      activity.take(message->kind());
      if (const auto* setup = message->as<wire::ConfigureT>()) {
        rank = message->rank();
        listen_only_on(setup->interface);
        worker.emplace(link, inbox, activity, open(rank, *setup), rank, *setup);
      } else {
        worker.value().handle(*message);
      }
      message.reset();
      activity.take(wire::Body::NONE);
    }
    std::_Exit(0);
  } catch (const OpError& error) {
    failure = failure_of(error.what());
    if (const auto* run = message->as<wire::RunT>(); run != nullptr && error.origin >= 0) {
      failure.fault = wire::Fault::Op;
      failure.run = run->run;
      failure.origin = error.origin;
      failure.kind = error.kind;
    }
  } catch (const std::exception& error) {
    failure = failure_after_news(error);
  }
  link.send(Message(failure, rank));
  for (;;) pause();
}

}  // namespace

int serve(Open open) {
  if (fcntl(kWorkerDescriptor, F_SETFD, FD_CLOEXEC) != 0) {
    std::cerr << "a worker is started by meshwrightd, not by hand\n";
    return 2;
  }
  serve_daemon(WorkerLink(Descriptor(kWorkerDescriptor)), open);
}

}  // namespace meshwright
