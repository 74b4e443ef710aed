#include "comm/transports/verbs/connection.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <random>

namespace meshwright::verbs {
namespace {

constexpr uint32_t kPacketNumbers = 1 << 24;
// The most is 7, but Soft-RoCE takes that to mean for ever.
constexpr uint8_t kRetries = 6;
constexpr uint8_t kNotReadyPause = 12;  // 0.64 ms
constexpr uint8_t kHopLimit = 255;
constexpr uint64_t kReceiveBit = 1;

uint64_t address_of(const std::byte* bytes) { return reinterpret_cast<uintptr_t>(bytes); }

ibv_sge gather(std::span<const std::byte> bytes, uint32_t key) {
  return {address_of(bytes.data()), static_cast<uint32_t>(bytes.size()), key};
}

}  // namespace

// A random first packet number keeps out stray packets for an earlier queue pair that had the same number.
Connection::Connection(Device& device, int owner, const Shape& shape)
    : device_(device),
      owner_(owner),
      shape_(shape),
      first_packet_(std::random_device()() % kPacketNumbers),
      finished_(shape.depth),
      memory_(2 * shape.slot_bytes * shape.depth + 1),
      region_(device.pin(memory_, /*writable=*/true, "register its message buffers")),
      pair_(device.make_queue_pair(shape.depth)) {
  ibv_qp_attr to{};
  to.qp_state = IBV_QPS_INIT;
  to.port_num = device.outlet().port;
  to.qp_access_flags = IBV_ACCESS_REMOTE_WRITE;
  check_verb(ibv_modify_qp(pair_.get(), &to, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS),
             "prepare a queue pair");
  for (int letter = 0; letter < shape.depth; ++letter) offer_slot(letter);
}

Connection::End Connection::end() const {
  return {pair_->qp_num, first_packet_, {address_of(&memory_.back()), region_->rkey}};
}

void Connection::connect(const End& other, const Address& address, int ack_timeout) {
  other_count_ = other.count;
  const Outlet& outlet = device_.outlet();
  const Path path = path_between(outlet.address, address);
  ibv_qp_attr to{};
  to.qp_state = IBV_QPS_RTR;
  to.path_mtu = static_cast<ibv_mtu>(std::countr_zero(static_cast<unsigned>(path.mtu) / 128));
  to.dest_qp_num = other.number;
  to.rq_psn = other.first_packet;
  to.max_dest_rd_atomic = 1;
  to.min_rnr_timer = kNotReadyPause;
  to.ah_attr.port_num = outlet.port;
  to.ah_attr.dlid = address.lid;
  if (path.global) {
    to.ah_attr.is_global = 1;
    std::ranges::copy(address.gid, to.ah_attr.grh.dgid.raw);
    to.ah_attr.grh.sgid_index = outlet.gid_index;
    to.ah_attr.grh.hop_limit = kHopLimit;
  }
  // On RoCE this looks for the other end's Ethernet address, and so fails if there is no route.
  check_verb(ibv_modify_qp(pair_.get(), &to,
                           IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                               IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER),
             "find a path");

  to.qp_state = IBV_QPS_RTS;
  to.sq_psn = first_packet_;
  to.max_rd_atomic = 1;
  to.timeout = ack_timeout;
  to.retry_cnt = to.rnr_retry = kRetries;
  check_verb(ibv_modify_qp(pair_.get(), &to,
                           IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_RETRY_CNT |
                               IBV_QP_RNR_RETRY | IBV_QP_TIMEOUT),
             "open a connection");
}

bool Connection::can_send() const {
  const std::byte count = std::atomic_ref(const_cast<std::byte&>(memory_.back())).load(std::memory_order_acquire);
  const auto unread = static_cast<uint8_t>(sent_letters_ - std::to_integer<uint8_t>(count));
  return can_write() && unread < shape_.depth;
}

void Connection::send(std::span<const std::byte> head, std::span<const std::byte> body, bool* finished) {
  const std::span<std::byte> letter = outgoing_slot().first(head.size() + body.size());
  std::ranges::copy(body, std::ranges::copy(head, letter.begin()).out);
  post(IBV_WR_SEND, letter, region_->lkey, {}, finished);
  ++sent_letters_;
}

void Connection::write(std::span<const std::byte> bytes, uint32_t key, Remote to) {
  post(IBV_WR_RDMA_WRITE, bytes, key, to, nullptr);
}

void Connection::return_credits() {
  if (2 * (read_letters_ - told_letters_) >= finished_.size() && can_write()) tell_count();
}

void Connection::probe() {
  if (idle()) tell_count();
}

void Connection::complete(const ibv_wc& completion, const Reader& read) {
  // Each of the two queues completes in the order of its requests.
  if ((completion.wr_id & kReceiveBit) == 0) {
    if (bool* finished = finished_[completed_++ % finished_.size()]) *finished = true;
    return;
  }
  const uint64_t letter = read_letters_++;
  read(incoming_slot(letter).first(completion.byte_len));
  offer_slot(letter);
}

std::span<std::byte> Connection::incoming_slot(uint64_t letter) {
  return std::span(memory_).subspan(letter % shape_.depth * shape_.slot_bytes, shape_.slot_bytes);
}

// That of the next request. It is free, as the one that had it last has completed.
std::span<std::byte> Connection::outgoing_slot() {
  return std::span(memory_).subspan((shape_.depth + posted_ % shape_.depth) * shape_.slot_bytes, shape_.slot_bytes);
}

void Connection::offer_slot(uint64_t letter) {
  ibv_sge slot = gather(incoming_slot(letter), region_->lkey);
  ibv_recv_wr request{owner_ << 1 | kReceiveBit, nullptr, &slot, 1};
  ibv_recv_wr* refused = nullptr;
  check_verb(ibv_post_recv(pair_.get(), &request, &refused), "post a receive");
}

void Connection::tell_count() {
  const std::span<std::byte> count = outgoing_slot().first(1);
  count[0] = static_cast<std::byte>(read_letters_);
  write(count, region_->lkey, other_count_);
  told_letters_ = read_letters_;
}

void Connection::post(ibv_wr_opcode operation, std::span<const std::byte> bytes, uint32_t key, Remote to,
                      bool* finished) {
  ibv_sge source = gather(bytes, key);
  ibv_send_wr request{};
  request.wr_id = owner_ << 1;
  request.sg_list = &source;
  request.num_sge = 1;
  request.opcode = operation;
  request.wr.rdma.remote_addr = to.address;
  request.wr.rdma.rkey = to.key;
  ibv_send_wr* refused = nullptr;
  check_verb(ibv_post_send(pair_.get(), &request, &refused), "post a send");
  finished_[posted_++ % finished_.size()] = finished;
}

}  // namespace meshwright::verbs
