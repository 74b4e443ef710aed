#pragma once

#include <thread>

#include "base/process.h"
#include "comm/control/worker_link.h"

namespace meshwright {

// Stands in for the daemons and the launcher at the fences of some processes. It goes on until this process ends.
class Fences {
 public:
  // For the next rank, whose process must be started before the next call.
  void admit(Command& command) {
    auto [ours, theirs] = Descriptor::socket_pair();
    links_.push_back(std::make_shared<const WorkerLink>(std::move(ours)));
    latest_ = std::move(theirs);
    command.descriptors[kFenceDescriptor] = latest_.get();
  }

  void serve() const {
    std::thread([links = links_] {
      for (;;) {
        Bytes all;
        for (const auto& link : links) {
          const auto part = link->receive([](const Message&, size_t size) { return Blob::allocate(size); });
          if (!part) return;
          all.insert(all.end(), part->payload.bytes.begin(), part->payload.bytes.end());
        }
        for (const auto& link : links) link->send(Message(wire::FenceT(), -1, Blob::of(all)));
      }
    }).detach();
  }

 private:
  std::vector<std::shared_ptr<const WorkerLink>> links_;
  Descriptor latest_;
};

}  // namespace meshwright
