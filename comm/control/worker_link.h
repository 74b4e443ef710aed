#pragma once

#include <functional>
#include <mutex>
#include <optional>

#include "base/descriptor.h"
#include "comm/control/message.h"

namespace meshwright {

// The descriptor on which a worker finds its daemon.
constexpr int kWorkerDescriptor = 100;
// And the one for its fences, whose answers must not queue behind its orders.
constexpr int kFenceDescriptor = 101;
// The folders of PyTorch's libraries, which the commands find for the workers.
constexpr const char* kLibraryPathVariable = "MESHWRIGHT_LIBRARY_PATH";

// The Python that runs the script, and on a node its loaders.
constexpr const char* kPythonVariable = "MESHWRIGHT_PYTHON";
// For a daemon on the launcher's machine: what that launcher gives as the `owner` of its Reserve.
constexpr const char* kOwnerVariable = "MESHWRIGHT_OWNER";

// Whether a variable of a job's `env` reaches the workers too.
bool is_tuning_variable(std::string_view name);

// The worker's end of its channel. It blocks, as a worker does one thing at a time.
class WorkerLink {
 public:
  explicit WorkerLink(Descriptor socket) : socket_(std::move(socket)) {}

  // Any thread may call it.
  void send(const Message& message) const;
  // A message without its payload, which must be read before the next. Nothing, or false, once the daemon has gone.
  struct Head {
    Message message;
    size_t payload_size = 0;
  };
  std::optional<Head> receive_head() const;
  bool receive_payload(std::span<std::byte> into) const { return socket_.read_all(into); }
  // Both parts. `allocate` decides where the payload goes.
  using Allocate = std::function<Blob(const Message&, size_t size)>;
  std::optional<Message> receive(const Allocate& allocate) const;
  bool has_input() const;

 private:
  Descriptor socket_;
  mutable std::mutex sending_;
};

}  // namespace meshwright
