#include "worker/look_ahead.h"

#include "ir/strides.h"
#include "worker/slot.h"

namespace meshwright {
namespace {

constexpr std::chrono::microseconds kBetweenLooks{50};
// Of the next batch. They are outside the pool.
constexpr size_t kMostBytesAhead = size_t{32} << 20;

}  // namespace

void LookAhead::allow_reads() {
  wire::IssuedT issued;
  issued.run = run_.run;
  worker_.link.send(Message(issued, worker_.rank));
}

// By then every op of the forward pass has seen its data, so bad data still fails the read.
void LookAhead::reach(const Instruction& instruction, int micro_batch) {
  const auto* compute = std::get_if<Compute>(&instruction.action);
  if (!answers_reads_ && !worker_.is_asynchronous && run_.ends_step && compute != nullptr && compute->op.backward &&
      micro_batch == executor_.plan().micro_batches - 1) {
    answers_reads_ = true;
    allow_reads();
  }
  const bool prefetches = !has_prefetched_ && worker_.offloader != nullptr && worker_.offloader->is_disk_slow();
  if ((!answers_reads_ && !prefetches) || Clock::now() < next_look_) return;
  worker_.inbox.read_ahead(prefetches ? kMostBytesAhead : 0);
  if (answers_reads_) answer_reads();
  if (prefetches) prefetch_rows();
  next_look_ = Clock::now() + kBetweenLooks;
}

// Answers keep their order, and a later run may give a handle another value.
void LookAhead::answer_reads() {
  std::deque<Message>& waiting = worker_.inbox.waiting();
  auto is_in_the_way = [](const Message& message) {
    return message.kind() != wire::Body::Release && message.kind() != wire::Body::Save;
  };
  const auto next = std::ranges::find_if(waiting, is_in_the_way);
  const auto* wanted = next == waiting.end() ? nullptr : next->as<wire::FetchT>();
  if (wanted == nullptr) return;
  const auto output = std::ranges::find(run_.outputs, wanted->handle);
  if (output == run_.outputs.end()) return;
  const at::Tensor* result = executor_.early_result(executor_.plan().outputs.at(output - run_.outputs.begin()).buffer);
  if (result == nullptr || wanted->offset != 0 || std::cmp_not_equal(wanted->bytes, result->nbytes())) return;
  const auto* bytes = static_cast<const std::byte*>(result->const_data_ptr());
  worker_.link.send(Message(wire::PieceT(), worker_.rank, Blob::of(Bytes(bytes, bytes + result->nbytes()))));
  waiting.erase(next);
  worker_.activity.count_message();
}

void LookAhead::prefetch_rows() {
  const std::deque<Message>& waiting = worker_.inbox.waiting();
  const auto next = std::ranges::find(waiting, wire::Body::Run, &Message::kind);
  if (next == waiting.end()) return;
  has_prefetched_ = true;
  const wire::RunT& order = *next->as<wire::RunT>();
  if (order.plan == run_.plan) executor_.prefetch_rows([&](size_t input) { return upload_of(order.inputs.at(input)); });
}

at::Tensor LookAhead::upload_of(int64_t handle) const {
  for (const Message& message : worker_.inbox.waiting()) {
    const auto* upload = message.as<wire::UploadT>();
    if (upload == nullptr || upload->handle != handle) continue;
    const TensorType type{static_cast<DType>(upload->dtype), upload->shape};
    if (!upload->shared && std::ssize(message.payload.bytes) != type.bytes()) break;
    std::byte* bytes =
        upload->shared ? worker_.shared_inputs.find(*upload->shared, type.bytes()) : message.payload.bytes.data();
    return tensor_at(bytes, type.shape, dense_strides(type.shape), static_cast<at::ScalarType>(type.dtype));
  }
  return {};
}

}  // namespace meshwright
