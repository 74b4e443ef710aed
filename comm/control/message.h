#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "ir/wire.h"
#include "messages_generated.h"

namespace meshwright {

constexpr int kProtocol = 7;
constexpr uint64_t kLargestEnvelope = uint64_t{1} << 28;
constexpr uint64_t kLargestPayload = uint64_t{1} << 38;
// A daemon holds each message whole, so a tensor passes through it in parts.
constexpr int64_t kTensorPartBytes = int64_t{16} << 20;

// Bytes that whoever holds the blob keeps alive.
struct Blob {
  std::shared_ptr<const void> owner;
  std::span<std::byte> bytes;

  static Blob allocate(size_t size);  // Uninitialised.
  static Blob of(Bytes bytes);
  Blob part(size_t offset, size_t size) const { return {owner, bytes.subspan(offset, size)}; }
};

// Bulk data travels beside the envelope, so that it is not copied into it, nor bound by its limit of 2 GiB.
struct Message {
  wire::EnvelopeT envelope;
  Blob payload;

  Message() = default;
  template <class Body, class = typename Body::TableType>
  explicit Message(Body body, int rank = -1, Blob data = {}) : payload(std::move(data)) {
    envelope.rank = rank;
    envelope.body.Set(std::move(body));
  }

  int rank() const { return envelope.rank; }
  wire::Body kind() const { return envelope.body.type; }
  const char* name() const { return wire::EnumNameBody(kind()); }
  // Null if the message is of another kind.
  template <class Body>
  const Body* as() const {
    const bool matches = kind() == wire::BodyTraits<typename Body::TableType>::enum_value;
    return matches ? static_cast<const Body*>(envelope.body.value) : nullptr;
  }
};

wire::FailureT failure_of(std::string text, wire::Fault fault = wire::Fault::Fatal);
Message hello();

// A frame is this header, then the envelope, then the payload. Sizes are little-endian.
struct FrameHeader {
  uint64_t envelope_size = 0;
  uint64_t payload_size = 0;
};

// The header and the envelope.
Bytes encode_head(const Message& message);
// Converts from wire order, and throws if the sizes cannot be right.
FrameHeader decode_header(FrameHeader raw);
wire::EnvelopeT decode_envelope(std::span<const std::byte> bytes);

// Names this release and its PyTorch. All processes of a job must agree on it.
const char* build_name();

}  // namespace meshwright
