#include "comm/control/metrics.h"

#include <fcntl.h>

#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http.hpp>
#include <iomanip>
#include "base/text.h"

namespace meshwright {
namespace {

namespace http = boost::beast::http;
using Tcp = boost::asio::ip::tcp;

constexpr std::chrono::seconds kScrapeLimit{5};
constexpr long kMostScrapes = 32;

std::string escaped(const std::string& label) {
  std::string text;
  for (const char letter : printable_lines(label)) {
    if (letter == '\\' || letter == '"' || letter == '\n') text += '\\';
    text += letter == '\n' ? 'n' : letter;
  }
  return text;
}

struct MetricsServer : std::enable_shared_from_this<MetricsServer> {
  explicit MetricsServer(boost::asio::io_context& io) : acceptor(io), pause(io) {}
  void accept_next();

  Tcp::acceptor acceptor;
  boost::asio::steady_timer pause;
  std::function<void(Metrics&)> collect;
};

struct Scrape : std::enable_shared_from_this<Scrape> {
  Scrape(std::shared_ptr<MetricsServer> from, Tcp::socket peer)
      : server(std::move(from)), socket(std::move(peer)), deadline(socket.get_executor(), kScrapeLimit) {}

  void start() {
    fcntl(socket.native_handle(), F_SETFD, FD_CLOEXEC);
    deadline.async_wait([weak = weak_from_this()](boost::system::error_code error) {
      if (const auto self = weak.lock()) self->socket.close(error);
    });
    http::async_read(socket, buffer, request, [self = shared_from_this()](boost::system::error_code error, size_t) {
      if (!error && self->server->acceptor.is_open()) self->answer();
    });
  }

  void answer() {
    if (request.method() != http::verb::get) {
      response.result(http::status::method_not_allowed);
    } else if (request.target().substr(0, request.target().find('?')) != "/metrics") {
      response.result(http::status::not_found);
    } else {
      Metrics metrics;
      server->collect(metrics);
      response.body() = metrics.text();
    }
    response.set(http::field::content_type, "text/plain; version=0.0.4; charset=utf-8");
    response.keep_alive(false);
    response.prepare_payload();
    http::async_write(socket, response, [self = shared_from_this()](boost::system::error_code, size_t) {});
  }

  std::shared_ptr<MetricsServer> server;
  Tcp::socket socket;
  boost::asio::steady_timer deadline;
  boost::beast::flat_buffer buffer;
  http::request<http::empty_body> request;
  http::response<http::string_body> response;
};

void MetricsServer::accept_next() {
  acceptor.async_accept([self = shared_from_this()](boost::system::error_code error, Tcp::socket peer) {
    if (!self->acceptor.is_open()) return;
    // Each scrape holds the server once.
    if (!error && self.use_count() <= kMostScrapes) std::make_shared<Scrape>(self, std::move(peer))->start();
    self->pause.expires_after(std::chrono::milliseconds(error ? 100 : 0));
    self->pause.async_wait([self](boost::system::error_code) { self->accept_next(); });
  });
}

}  // namespace

void Metrics::add(const std::string& name, const char* help, double value, const Labels& labels) {
  const std::string full = "meshwright_" + name;
  std::string& family = families_[name];
  if (family.empty()) {
    family =
        concat("# HELP ", full, ' ', help, "\n# TYPE ", full, name.ends_with("_total") ? " counter\n" : " gauge\n");
  }
  std::vector<std::string> pairs;
  for (const auto& [key, text] : labels) pairs.push_back(concat(key, "=\"", escaped(text), '"'));
  family +=
      concat(full, pairs.empty() ? "" : concat('{', join(pairs, ","), '}'), ' ', std::setprecision(15), value, '\n');
}

std::string Metrics::text() const {
  std::string all;
  for (const auto& entry : families_) all += entry.second;
  return all;
}

void RankTotals::add(const wire::DoneT& done) {
  ++runs;
  steps += done.ends_step ? 1 : 0;
  flops += done.flops - last_.flops;
  sent_bytes += done.sent_bytes - last_.sent_bytes;
  input_bytes += done.input_bytes - last_.input_bytes;
  running_seconds += done.seconds;
  waiting_seconds += done.waiting_seconds;
  idle_seconds += done.idle_seconds;
  weight_bytes = done.weight_bytes;
  reserved_bytes = done.reserved_bytes;
  peak_bytes = std::max(peak_bytes, done.peak_bytes);
  peak_rss_bytes = std::max(peak_rss_bytes, done.peak_rss_bytes);
  host_bytes = std::max(host_bytes, done.host_bytes);
  disk_bytes = std::max(disk_bytes, done.disk_bytes);
  cache_lookups += done.cache_lookups - last_.cache_lookups;
  cache_misses += done.cache_misses - last_.cache_misses;
  prefetched_rows += done.prefetched_rows - last_.prefetched_rows;
  last_ = done;
}

std::optional<double> RankTotals::cache_hit_rate() const {
  if (cache_lookups == 0) return std::nullopt;
  return 1 - static_cast<double>(cache_misses) / static_cast<double>(cache_lookups);
}

void RankTotals::publish(Metrics& metrics, const Metrics::Labels& labels) const {
  auto add = [&](const char* name, const char* help, auto value) {
    metrics.add(name, help, static_cast<double>(value), labels);
  };
  add("steps_total", "Runs that updated weights.", steps);
  add("runs_total", "Runs of plans.", runs);
  add("flops_total", "Operations of matmuls, convolutions and attention.", flops);
  add("sent_bytes_total", "Sent to other ranks.", sent_bytes);
  add("input_bytes_total", "Received from the script.", input_bytes);
  add("running_seconds_total", "Time in runs.", running_seconds);
  add("network_wait_seconds_total", "Time in runs spent waiting for other ranks.", waiting_seconds);
  add("script_wait_seconds_total", "Time between runs.", idle_seconds);
  add("peak_bytes", "The most memory in tensors and scratch.", peak_bytes);
  add("host_bytes", "The most that was offloaded to host memory.", host_bytes);
  add("disk_bytes", "The most that was offloaded to the disk.", disk_bytes);
  add("cache_lookups_total", "Rows looked up in offloaded tables.", cache_lookups);
  add("cache_misses_total", "Those that were not in the device's cache.", cache_misses);
  add("prefetched_rows_total", "Rows of the next batch that the disk was asked for ahead.", prefetched_rows);
}

Subscription serve_metrics(EventLoop& loop, Endpoint& endpoint, std::function<void(Metrics&)> collect) {
  const auto server = std::make_shared<MetricsServer>(loop.context());
  server->collect = std::move(collect);
  try {
    const auto addresses =
        Tcp::resolver(loop.context()).resolve(endpoint.host, std::to_string(endpoint.port), Tcp::resolver::passive);
    server->acceptor = Tcp::acceptor(loop.context(), addresses.begin()->endpoint());
  } catch (const boost::system::system_error& error) {
    fail("cannot serve metrics on ", endpoint, ": ", error.code().message());
  }
  fcntl(server->acceptor.native_handle(), F_SETFD, FD_CLOEXEC);
  endpoint.port = server->acceptor.local_endpoint().port();
  server->accept_next();
  return {server.get(), [server](MetricsServer*) {
            boost::system::error_code ignored;
            server->acceptor.close(ignored);
          }};
}

}  // namespace meshwright
