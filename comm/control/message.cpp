#include "comm/control/message.h"

#include <cstring>

namespace meshwright {

Blob Blob::allocate(size_t size) {
  const std::shared_ptr<void> memory(::operator new(size), [](void* block) { ::operator delete(block); });
  return {memory, {static_cast<std::byte*>(memory.get()), size}};
}

Blob Blob::of(Bytes bytes) {
  const auto owner = std::make_shared<Bytes>(std::move(bytes));
  return {owner, *owner};
}

wire::FailureT failure_of(std::string text, wire::Fault fault) {
  wire::FailureT failure;
  failure.text = std::move(text);
  failure.fault = fault;
  return failure;
}

Message hello() {
  wire::HelloT greeting;
  greeting.protocol = kProtocol;
  return Message(greeting);
}

Bytes encode_head(const Message& message) {
  flatbuffers::FlatBufferBuilder builder;
  builder.Finish(wire::Envelope::Pack(builder, &message.envelope));
  const FrameHeader header{flatbuffers::EndianScalar<uint64_t>(builder.GetSize()),
                           flatbuffers::EndianScalar<uint64_t>(message.payload.bytes.size())};
  Bytes head(sizeof header + builder.GetSize());
  std::memcpy(head.data(), &header, sizeof header);
  std::memcpy(head.data() + sizeof header, builder.GetBufferPointer(), builder.GetSize());
  return head;
}

FrameHeader decode_header(FrameHeader raw) {
  const FrameHeader header{flatbuffers::EndianScalar(raw.envelope_size), flatbuffers::EndianScalar(raw.payload_size)};
  require(header.envelope_size <= kLargestEnvelope && header.payload_size <= kLargestPayload, "a message of ",
          header.envelope_size, " bytes with ", header.payload_size, " of data is over the limits of ",
          kLargestEnvelope >> 20, " MiB and ", kLargestPayload >> 30, " GiB");
  return header;
}

wire::EnvelopeT decode_envelope(std::span<const std::byte> bytes) {
  flatbuffers::Verifier verifier(reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size());
  require(verifier.VerifyBuffer<wire::Envelope>(nullptr), "a message is damaged");
  wire::EnvelopeT envelope;
  flatbuffers::GetRoot<wire::Envelope>(bytes.data())->UnPackTo(&envelope);
  require(envelope.body.value != nullptr, "a message is of an unknown kind");
  return envelope;
}

const char* build_name() { return MESHWRIGHT_BUILD_NAME; }

}  // namespace meshwright
