#include "comm/control/worker_link.h"

#include <poll.h>

#include <algorithm>
#include <array>

namespace meshwright {

bool is_tuning_variable(std::string_view name) {
  constexpr std::array kPrefixes = {"ATEN_CPU_CAPABILITY",
                                    "CUBLAS",
                                    "CUDA_DEVICE_MAX_CONNECTIONS",
                                    "CUDA_LAUNCH_BLOCKING",
                                    "CUDA_MODULE_LOADING",
                                    "CUDNN_",
                                    "DNNL_",
                                    "FI_",
                                    "GOMP_",
                                    "MKL_",
                                    "NCCL_",
                                    "NVIDIA_TF32_OVERRIDE",
                                    "OFI_NCCL_",
                                    "OMPI_MCA_",
                                    "OMP_",
                                    "ONEDNN_",
                                    "TORCH_CUDNN_",
                                    "UCX_"};
  return std::ranges::any_of(kPrefixes, [&](const char* prefix) { return name.starts_with(prefix); });
}

void WorkerLink::send(const Message& message) const {
  const std::lock_guard lock(sending_);
  socket_.write_all(encode_head(message));
  socket_.write_all(message.payload.bytes);
}

std::optional<WorkerLink::Head> WorkerLink::receive_head() const {
  FrameHeader header;
  if (!socket_.read_all(std::as_writable_bytes(std::span(&header, 1)))) return std::nullopt;
  header = decode_header(header);
  Bytes envelope(header.envelope_size);
  if (!socket_.read_all(envelope)) return std::nullopt;
  Head head{.payload_size = header.payload_size};
  head.message.envelope = decode_envelope(envelope);
  return head;
}

std::optional<Message> WorkerLink::receive(const Allocate& allocate) const {
  std::optional<Head> head = receive_head();
  if (!head) return std::nullopt;
  head->message.payload = allocate(head->message, head->payload_size);
  return receive_payload(head->message.payload.bytes) ? std::optional(std::move(head->message)) : std::nullopt;
}

bool WorkerLink::has_input() const {
  pollfd asked{socket_.get(), POLLIN};
  return poll(&asked, 1, 0) > 0;
}

}  // namespace meshwright
