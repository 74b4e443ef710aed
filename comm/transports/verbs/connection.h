#pragma once

#include <functional>

#include "comm/transports/verbs/device.h"

namespace meshwright::verbs {

// Where a peer may write.
struct Remote {
  uint64_t address = 0;
  uint32_t key = 0;
};

// A reliable connection that carries letters and RDMA writes, in order, and overruns no queue at either end.
//
// Each end has `depth` slots for letters, and a letter is sent only against the credit for one of them. An end returns
// credits by writing its count of the letters that it has read into the other's memory. That takes no credit itself, so
// two ends can never wait for each other's.
class Connection {
 public:
  // The count is one byte, which no one can see half written.
  static constexpr int kMostDepth = 255;

  // Both ends must have the same.
  struct Shape {
    int depth;
    size_t slot_bytes;
  };
  // What the other end has to know.
  struct End {
    uint32_t number = 0;
    uint32_t first_packet = 0;
    Remote count;
  };
  using Reader = std::function<void(std::span<const std::byte> letter)>;

  // `owner` is what `owner_of` gives for its completions.
  Connection(Device& device, int owner, const Shape& shape);

  static int owner_of(const ibv_wc& completion) { return static_cast<int>(completion.wr_id >> 1); }
  End end() const;
  // Nothing may be sent until the other end has done this too. `ack_timeout` is as in Settings.
  void connect(const End& other, const Address& address, int ack_timeout);

  bool can_write() const { return posted_ - completed_ < finished_.size(); }
  bool can_send() const;
  bool idle() const { return posted_ == completed_; }
  // Both parts are copied. `finished`, if any, is set once the other end has the letter and all before it.
  void send(std::span<const std::byte> head, std::span<const std::byte> body, bool* finished);
  void write(std::span<const std::byte> bytes, uint32_t key, Remote to);
  // If enough are owed and there is room.
  void return_credits();
  // Unless something is in flight anyway, sends what only the other end's adapter has to answer.
  void probe();
  // Takes one of its own completions, which must be a success.
  void complete(const ibv_wc& completion, const Reader& read);

 private:
  std::span<std::byte> incoming_slot(uint64_t letter);
  std::span<std::byte> outgoing_slot();
  void offer_slot(uint64_t letter);
  void tell_count();
  void post(ibv_wr_opcode operation, std::span<const std::byte> bytes, uint32_t key, Remote to, bool* finished);

  Device& device_;
  uint64_t owner_;
  Shape shape_;
  uint32_t first_packet_;
  Remote other_count_;

  uint64_t posted_ = 0;
  uint64_t completed_ = 0;
  std::vector<bool*> finished_;  // A ring, by request.
  uint64_t sent_letters_ = 0;
  uint64_t read_letters_ = 0;
  uint64_t told_letters_ = 0;

  std::vector<std::byte> memory_;  // The incoming slots, the outgoing ones, and last the other end's count.
  Handle<ibv_mr> region_;
  Handle<ibv_qp> pair_;
};

}  // namespace meshwright::verbs
