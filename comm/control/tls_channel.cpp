#include <fcntl.h>
#include <netinet/tcp.h>

#include <boost/asio/connect.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/ssl.hpp>
#include <boost/asio/steady_timer.hpp>
#include <cstring>
#include <list>
#include <map>

#include "comm/control/framed_channel.h"

namespace meshwright {
namespace {

namespace asio = boost::asio;
using asio::ip::tcp;
using ErrorCode = boost::system::error_code;

constexpr std::chrono::seconds kConnectLimit{5};
constexpr double kFirstPatience = 15;

std::string identity_of(const Secret& secret) { return secret.job.empty() ? "meshwright" : "job " + secret.job; }

// TLS 1.3 with an external pre-shared key, which authenticates both ends, and an ephemeral key exchange.
class TlsContext {
 public:
  explicit TlsContext(const Secret& secret)
      : secrets{{identity_of(secret), secret}}, context_(asio::ssl::context::tls) {
    SSL_CTX* raw = context_.native_handle();
    SSL_CTX_set_min_proto_version(raw, TLS1_3_VERSION);
    SSL_CTX_set_ciphersuites(raw, "TLS_AES_128_GCM_SHA256:TLS_CHACHA20_POLY1305_SHA256");
    SSL_CTX_set_num_tickets(raw, 0);
    SSL_CTX_set_psk_client_callback(
        raw, [](SSL* ssl, const char*, char* identity, unsigned length, unsigned char* key, unsigned capacity) {
          const std::string& own = use_of(ssl).context->secrets.begin()->first;
          if (own.size() >= length) return 0U;
          std::memcpy(identity, own.c_str(), own.size() + 1);
          return copy_key(ssl, identity, key, capacity);
        });
    SSL_CTX_set_psk_server_callback(raw, copy_key);
  }

  // One connection's. OpenSSL stops at the first identity that has a key, and fails unless that key is proved.
  struct Use {
    std::shared_ptr<TlsContext> context;
    std::string job;
  };
  static void bind(SSL* ssl, Use& use) { SSL_set_ex_data(ssl, slot(), &use); }
  asio::ssl::context& get() { return context_; }

  std::map<std::string, Secret> secrets;  // By identity. A client has one.

 private:
  static int slot() {
    static const int index = SSL_get_ex_new_index(0, nullptr, nullptr, nullptr, nullptr);
    return index;
  }
  static Use& use_of(SSL* ssl) { return *static_cast<Use*>(SSL_get_ex_data(ssl, slot())); }

  static unsigned copy_key(SSL* ssl, const char* identity, unsigned char* key, unsigned capacity) {
    Use& use = use_of(ssl);
    const auto found = use.context->secrets.find(identity == nullptr ? "" : identity);
    if (found == use.context->secrets.end() || capacity < found->second.key.size()) return 0;
    use.job = found->second.job;
    std::ranges::copy(found->second.key, key);
    return found->second.key.size();
  }

  asio::ssl::context context_;
};

class TlsChannel : public FramedChannel<asio::ssl::stream<tcp::socket>> {
 public:
  TlsChannel(asio::io_context& io, std::shared_ptr<TlsContext> tls)
      : FramedChannel(io, tls->get()), use_{std::move(tls)}, deadline_(io) {
    TlsContext::bind(stream().native_handle(), use_);
  }

  tcp::socket& socket() { return stream().next_layer(); }
  std::string local_address() const override { return local_address_; }
  std::string job() const override { return use_.job; }
  void set_patience(double seconds) override { set(IPPROTO_TCP, TCP_USER_TIMEOUT, static_cast<int>(seconds * 1000)); }

  // Until the handshake ends.
  void limit_time(std::function<void()> on_expiry) {
    deadline_.expires_after(kConnectLimit);
    deadline_.async_wait([self = shared_from_this(), on_expiry = std::move(on_expiry)](ErrorCode cancelled) {
      if (cancelled) return;
      on_expiry();
      self->close();
    });
  }
  void lift_limit() { deadline_.cancel(); }

  void shake_hands(asio::ssl::stream_base::handshake_type side, std::function<void(ErrorCode)> done) {
    ErrorCode ignored;
    local_address_ = socket().local_endpoint(ignored).address().to_string();
    tune();
    // No authority is trusted, so a server that offers a certificate instead of proving the key is refused.
    if (side == asio::ssl::stream_base::client) stream().set_verify_mode(asio::ssl::verify_peer);
    stream().async_handshake(side, [this, self = shared_from_this(), done = std::move(done)](ErrorCode error) {
      lift_limit();
      done(error);
    });
  }

 private:
  void set(int level, int option, int value) {
    setsockopt(socket().native_handle(), level, option, &value, sizeof value);
  }

  // A peer that vanishes without a word is noticed whether or not anything is being sent.
  void tune() {
    set(IPPROTO_TCP, TCP_NODELAY, 1);
    set(SOL_SOCKET, SO_KEEPALIVE, 1);
    set(IPPROTO_TCP, TCP_KEEPIDLE, 5);
    set(IPPROTO_TCP, TCP_KEEPINTVL, 2);
    set_patience(kFirstPatience);
    fcntl(socket().native_handle(), F_SETFD, FD_CLOEXEC);
  }

  TlsContext::Use use_;
  asio::steady_timer deadline_;
  std::string local_address_;
};

std::string explain_handshake(ErrorCode error) {
  if (error.category() == asio::error::get_ssl_category()) {
    const int reason = ERR_GET_REASON(static_cast<unsigned>(error.value()));
    if (reason == SSL_R_TLSV1_ALERT_DECRYPT_ERROR || reason == SSL_R_SSLV3_ALERT_ILLEGAL_PARAMETER) {
      return "wrong secret. Give the launcher and the daemon the same --secret-file.";
    }
  }
  return concat("what listens there is not a Meshwright daemon (", error.message(), ')');
}

}  // namespace

void connect(EventLoop& loop, const Endpoint& endpoint, const Secret& secret,
             std::function<void(std::shared_ptr<Channel>, const Refusal&)> done) {
  const auto channel = std::make_shared<TlsChannel>(loop.context(), std::make_shared<TlsContext>(secret));
  const auto resolver = std::make_shared<tcp::resolver>(loop.context());
  const auto finish = [channel, pending = std::make_shared<decltype(done)>(std::move(done))](const Refusal& why) {
    channel->lift_limit();
    if (*pending) std::exchange(*pending, nullptr)(why.text.empty() ? channel : nullptr, why);
  };
  channel->limit_time([finish] { finish({concat("no answer within ", kConnectLimit.count(), " s")}); });

  auto connected = [channel, finish](ErrorCode error, const tcp::endpoint&) {
    if (error) return finish({error.message() + ". Is meshwrightd running there, and listening on that address?"});
    channel->shake_hands(asio::ssl::stream_base::client, [finish](ErrorCode refusal) {
      finish({refusal ? explain_handshake(refusal) : "", true});
    });
  };
  resolver->async_resolve(endpoint.host, std::to_string(endpoint.port), tcp::resolver::numeric_service,
                          [=, keep = resolver](ErrorCode error, const tcp::resolver::results_type& addresses) {
                            if (error) return finish({"its name is unknown: " + error.message()});
                            asio::async_connect(channel->socket(), addresses, connected);
                          });
}

struct Listener::State : std::enable_shared_from_this<State> {
  State(asio::io_context& context, const Secret& secret)
      : io(context), acceptor(context), pause(context), tls(std::make_shared<TlsContext>(secret)) {}

  void accept_next() {
    const auto channel = std::make_shared<TlsChannel>(io, tls);
    acceptor.async_accept(channel->socket(), [self = shared_from_this(), channel](ErrorCode error) {
      if (!self->acceptor.is_open()) return;
      if (!error) self->greet(channel);
      // A lasting error, such as having no descriptors left, must not spin.
      self->pause.expires_after(std::chrono::milliseconds(error ? 100 : 0));
      self->pause.async_wait([self](ErrorCode) { self->accept_next(); });
    });
  }

  void greet(const std::shared_ptr<TlsChannel>& channel) {
    if (greeting.size() == kMostHandshakes) {
      greeting.front()->close();
      greeting.pop_front();
    }
    greeting.push_back(channel.get());
    ErrorCode ignored;
    const std::string peer = concat(channel->socket().remote_endpoint(ignored));
    channel->limit_time([] {});
    channel->shake_hands(asio::ssl::stream_base::server, [self = shared_from_this(), channel, peer](ErrorCode error) {
      self->greeting.remove(channel.get());
      if (!self->acceptor.is_open()) return;
      if (error) return self->on_refuse(concat(peer, ": ", error.message()));
      self->on_accept(channel);
    });
  }

  asio::io_context& io;
  tcp::acceptor acceptor;
  asio::steady_timer pause;
  std::shared_ptr<TlsContext> tls;
  std::list<TlsChannel*> greeting;  // The oldest first.
  OnAccept on_accept;
  OnRefuse on_refuse;
};

Listener::Listener(EventLoop& loop, const Endpoint& endpoint, const Secret& secret, OnAccept on_accept,
                   OnRefuse on_refuse)
    : state_(std::make_shared<State>(loop.context(), secret)) {
  state_->on_accept = std::move(on_accept);
  state_->on_refuse = std::move(on_refuse);
  try {
    const auto addresses =
        tcp::resolver(loop.context()).resolve(endpoint.host, std::to_string(endpoint.port), tcp::resolver::passive);
    state_->acceptor = tcp::acceptor(loop.context(), addresses.begin()->endpoint());
  } catch (const boost::system::system_error& error) {
    fail("cannot listen on ", endpoint, ": ", error.code().message());
  }
  fcntl(state_->acceptor.native_handle(), F_SETFD, FD_CLOEXEC);
  state_->accept_next();
}

Listener::~Listener() {
  ErrorCode ignored;
  state_->acceptor.close(ignored);
}

Subscription Listener::admit(const Secret& of_job) {
  state_->tls->secrets[identity_of(of_job)] = of_job;
  return {state_.get(), [tls = state_->tls, identity = identity_of(of_job)](void*) { tls->secrets.erase(identity); }};
}

Endpoint Listener::endpoint() const {
  const tcp::endpoint bound = state_->acceptor.local_endpoint();
  return {bound.address().to_string(), bound.port()};
}

}  // namespace meshwright
