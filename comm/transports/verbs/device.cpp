#include "comm/transports/verbs/device.h"

#include <fcntl.h>

#include <cerrno>

#include "comm/transports/verbs/memlock.h"
#include "comm/transports/verbs/survey.h"

namespace meshwright::verbs {
namespace {

// About the most that a driver pins for one entry of a queue.
constexpr size_t kEntryBytes = 256;

template <class Object>
Handle<Object> hold_pinned(Object* made, size_t bytes, const char* what) {
  if (made == nullptr) fail_to_pin(errno, bytes, what);
  return Handle<Object>(made);
}

}  // namespace

Device::Device(Outlet outlet, int requests) : outlet_(std::move(outlet)), context_(open_device(outlet_.device)) {
  if (fcntl(context_->async_fd, F_SETFL, fcntl(context_->async_fd, F_GETFL) | O_NONBLOCK) != 0) {
    check_verb(errno, "listen for the device's events");
  }
  ibv_device_attr facts{};
  check_verb(ibv_query_device(context_.get(), &facts), "query the device");
  require(requests <= facts.max_cqe, "the job has too many ranks for RDMA on ", outlet_.device, ": they need ",
          requests, " entries in a completion queue, and it allows ", facts.max_cqe, ". Set cluster.transport to mpi.");
  domain_ = hold_pinned(ibv_alloc_pd(context_.get()), 0, "make a protection domain");
  completions_ = hold_pinned(ibv_create_cq(context_.get(), requests, nullptr, nullptr, 0), requests * kEntryBytes,
                             "make a completion queue");
}

Handle<ibv_qp> Device::make_queue_pair(int depth) {
  ibv_qp_init_attr wanted{};
  wanted.send_cq = wanted.recv_cq = completions_.get();
  wanted.cap.max_send_wr = wanted.cap.max_recv_wr = depth;
  wanted.cap.max_send_sge = wanted.cap.max_recv_sge = 1;
  wanted.qp_type = IBV_QPT_RC;
  wanted.sq_sig_all = 1;
  return hold_pinned(ibv_create_qp(domain_.get(), &wanted), 2 * kEntryBytes * depth, "make a queue pair");
}

Handle<ibv_mr> Device::pin(std::span<const std::byte> bytes, bool writable, const char* what) {
  const unsigned access = writable ? IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE : 0;
  return hold_pinned(ibv_reg_mr(domain_.get(), const_cast<std::byte*>(bytes.data()), bytes.size(), access),
                     bytes.size(), what);
}

std::span<ibv_wc> Device::poll(std::span<ibv_wc> room) {
  if (!failure_.empty()) fail("the RDMA device ", outlet_.device, " has failed: ", failure_);
  const int count = ibv_poll_cq(completions_.get(), static_cast<int>(room.size()), room.data());
  require(count >= 0, "RDMA could not poll for completions");
  return room.first(count);
}

void Device::note_events() {
  for (ibv_async_event event{}; ibv_get_async_event(context_.get(), &event) == 0;) {
    if (event.event_type == IBV_EVENT_DEVICE_FATAL || event.event_type == IBV_EVENT_CQ_ERR) {
      failure_ = ibv_event_type_str(event.event_type);
    }
    const bool of_port = event.event_type == IBV_EVENT_PORT_ERR || event.event_type == IBV_EVENT_LID_CHANGE ||
                         event.event_type == IBV_EVENT_GID_CHANGE || event.event_type == IBV_EVENT_PKEY_CHANGE;
    if (of_port && event.element.port_num == outlet_.port) port_event_ = ibv_event_type_str(event.event_type);
    // Releasing the object that it concerns would wait for this.
    ibv_ack_async_event(&event);
  }
}

std::string Device::explain(const ibv_wc& completion) {
  note_events();
  return concat(ibv_wc_status_str(completion.status),
                completion.vendor_err == 0 ? "" : concat(", vendor error ", completion.vendor_err),
                port_event_.empty() ? "" : concat(", after '", port_event_, "' on this rank's own port"));
}

}  // namespace meshwright::verbs
