#include <fcntl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <boost/asio/local/stream_protocol.hpp>

#include "comm/control/framed_channel.h"

namespace meshwright {
namespace {

using Local = boost::asio::local::stream_protocol;
using LocalChannel = FramedChannel<Local::socket>;

// In Linux's abstract name space.
Local::endpoint address_of(const std::string& name) { return {std::string(1, '\0') + name}; }

bool is_own_user(Local::socket& socket) {
  fcntl(socket.native_handle(), F_SETFD, FD_CLOEXEC);
  ucred peer{};
  socklen_t size = sizeof peer;
  return getsockopt(socket.native_handle(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 && peer.uid == geteuid();
}

struct Door : std::enable_shared_from_this<Door> {
  Door(boost::asio::io_context& io, const std::string& name) : acceptor(io, address_of(name)) {
    fcntl(acceptor.native_handle(), F_SETFD, FD_CLOEXEC);
  }

  void accept_next() {
    acceptor.async_accept([self = shared_from_this()](boost::system::error_code error, Local::socket socket) {
      if (!self->acceptor.is_open()) return;
      if (!error && is_own_user(socket)) self->on_accept(std::make_shared<LocalChannel>(std::move(socket)));
      self->accept_next();
    });
  }

  Local::acceptor acceptor;
  std::function<void(std::shared_ptr<Channel>)> on_accept;
};

}  // namespace

std::shared_ptr<Channel> adopt_socket(EventLoop& loop, Descriptor socket) {
  return std::make_shared<LocalChannel>(loop.context(), Local(), socket.release());
}

Subscription listen_locally(EventLoop& loop, const std::string& name,
                            std::function<void(std::shared_ptr<Channel>)> on_accept) {
  const auto door = std::make_shared<Door>(loop.context(), name);
  door->on_accept = std::move(on_accept);
  door->accept_next();
  return {door.get(), [door](Door*) {
            boost::system::error_code ignored;
            door->acceptor.close(ignored);
          }};
}

std::shared_ptr<Channel> connect_locally(EventLoop& loop, const std::string& name) {
  Local::socket socket(loop.context());
  boost::system::error_code error;
  socket.connect(address_of(name), error);
  require(!error && is_own_user(socket),
          "cannot reach the job's launcher: ", error ? error.message() : "it runs as another user");
  return std::make_shared<LocalChannel>(std::move(socket));
}

}  // namespace meshwright
