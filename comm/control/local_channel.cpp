#include <boost/asio/local/stream_protocol.hpp>

#include "comm/control/framed_channel.h"

namespace meshwright {

std::shared_ptr<Channel> adopt_socket(EventLoop& loop, Descriptor socket) {
  using Protocol = boost::asio::local::stream_protocol;
  return std::make_shared<FramedChannel<Protocol::socket>>(loop.context(), Protocol(), socket.release());
}

}  // namespace meshwright
