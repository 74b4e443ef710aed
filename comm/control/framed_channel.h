#pragma once

#include <array>
#include <boost/asio/read.hpp>
#include <boost/asio/write.hpp>
#include <deque>

#include "comm/control/channel.h"

namespace meshwright {

// A Channel over any Asio stream. Its pending operations keep it alive.
template <class Stream>
class FramedChannel : public Channel, public std::enable_shared_from_this<FramedChannel<Stream>> {
 public:
  template <class... Args>
  explicit FramedChannel(Args&&... args) : stream_(std::forward<Args>(args)...) {}

  Stream& stream() { return stream_; }

  void start(OnMessage on_message, OnClose on_close) override {
    const bool reading = on_close_ != nullptr;
    on_message_ = std::move(on_message);
    on_close_ = std::move(on_close);
    if (!reading) read_header();
  }

  void send(Message message) override {
    if (closed_) return;
    outbox_.push_back({encode_head(message), std::move(message.payload)});
    process_traffic.sent += std::ssize(outbox_.back().head) + std::ssize(outbox_.back().payload.bytes);
    if (outbox_.size() == 1) write_next();
  }

  void close() override {
    closed_ = true;
    on_message_ = nullptr;
    on_close_ = nullptr;
    boost::system::error_code ignored;
    stream_.lowest_layer().close(ignored);
  }

 private:
  struct Frame {
    Bytes head;
    Blob payload;
  };

  void lose(const std::string& reason) {
    const OnClose on_close = on_close_;
    close();
    if (on_close) on_close(reason);
  }

  // A completion handler that goes on with `next` only while all is well.
  auto then(void (FramedChannel::*next)()) {
    return [self = this->shared_from_this(), next](boost::system::error_code error, size_t) {
      if (self->closed_) return;
      if (error) return self->lose(error.category() == boost::system::system_category() ? error.message() : "closed");
      try {
        (*self.*next)();
      } catch (const std::exception& problem) {
        self->lose(problem.what());
      }
    };
  }

  void read_header() {
    boost::asio::async_read(stream_, boost::asio::buffer(&header_, sizeof header_), then(&FramedChannel::read_rest));
  }

  void read_rest() {
    const FrameHeader header = decode_header(header_);
    envelope_.resize(header.envelope_size);
    payload_ = Blob::allocate(header.payload_size);
    const std::array parts = {boost::asio::buffer(envelope_.data(), envelope_.size()),
                              boost::asio::buffer(payload_.bytes.data(), payload_.bytes.size())};
    boost::asio::async_read(stream_, parts, everything, then(&FramedChannel::deliver));
  }

  void deliver() {
    process_traffic.received += static_cast<int64_t>(sizeof header_ + envelope_.size() + payload_.bytes.size());
    Message message;
    message.envelope = decode_envelope(envelope_);
    message.payload = std::move(payload_);
    const OnMessage on_message = on_message_;  // It may replace or close itself.
    on_message(std::move(message));
    if (!closed_) read_header();
  }

  void write_next() {
    Frame& frame = outbox_.front();
    const std::array parts = {boost::asio::buffer(frame.head.data(), frame.head.size()),
                              boost::asio::buffer(frame.payload.bytes.data(), frame.payload.bytes.size())};
    // A failed write is left for the reading side to report, after it has delivered the peer's last words.
    auto written = [self = this->shared_from_this()](boost::system::error_code error, size_t) {
      if (error || self->closed_) return;
      self->outbox_.pop_front();
      if (!self->outbox_.empty()) self->write_next();
    };
    boost::asio::async_write(stream_, parts, everything, std::move(written));
  }

  // Asio's own completion condition moves at most 64 KiB a call.
  static size_t everything(const boost::system::error_code& error, size_t) { return error ? 0 : size_t{1} << 30; }

  Stream stream_;
  OnMessage on_message_;
  OnClose on_close_;
  bool closed_ = false;
  FrameHeader header_;
  Bytes envelope_;
  Blob payload_;
  std::deque<Frame> outbox_;
};

}  // namespace meshwright
