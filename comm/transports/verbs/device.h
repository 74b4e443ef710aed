#pragma once

#include "comm/transports/verbs/handles.h"
#include "comm/transports/verbs/ports.h"

namespace meshwright::verbs {

// An open adapter, with the one protection domain and completion queue of all of a rank's connections.
// It must outlive what it makes.
class Device {
 public:
  // `requests` is the most that all its queue pairs can hold together. With room for each one's completion, the
  // completion queue cannot overflow.
  Device(Outlet outlet, int requests);

  const Outlet& outlet() const { return outlet_; }
  // A reliable one, with `depth` requests each way, which all give a completion.
  Handle<ibv_qp> make_queue_pair(int depth);
  // Registers memory. Unless it is `writable`, by peers too, its pages may be read-only.
  Handle<ibv_mr> pin(std::span<const std::byte> bytes, bool writable, const char* what);
  // Fills the start of `room`, and gives that.
  std::span<ibv_wc> poll(std::span<ibv_wc> room);
  // Looks for the failures after which no completion would come, and for which `poll` then throws. A system call.
  void note_events();
  // Why a request failed, with what has happened to the port, or else the peer would be blamed for that.
  std::string explain(const ibv_wc& completion);

 private:
  Outlet outlet_;
  Handle<ibv_context> context_;
  Handle<ibv_pd> domain_;
  Handle<ibv_cq> completions_;
  std::string failure_;
  std::string port_event_;
};

}  // namespace meshwright::verbs
