#include "comm/control/worker_link.h"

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

std::optional<Message> WorkerLink::receive(const std::function<Blob(const Message&, size_t)>& allocate) const {
  FrameHeader header;
  if (!socket_.read_all(std::as_writable_bytes(std::span(&header, 1)))) return std::nullopt;
  header = decode_header(header);
  Bytes envelope(header.envelope_size);
  if (!socket_.read_all(envelope)) return std::nullopt;
  Message message;
  message.envelope = decode_envelope(envelope);
  message.payload = allocate(message, header.payload_size);
  if (!socket_.read_all(message.payload.bytes)) return std::nullopt;
  return message;
}

}  // namespace meshwright
