#pragma once

#include <map>
#include <optional>
#include <string>

#include "base/event_loop.h"
#include "comm/control/endpoint.h"
#include "comm/control/message.h"

namespace meshwright {

// Figures in Prometheus's text format. A name that ends in _total is a counter, and any other a gauge.
class Metrics {
 public:
  using Labels = std::map<std::string, std::string>;

  void add(const std::string& name, const char* help, double value, const Labels& labels = {});
  std::string text() const;

 private:
  std::map<std::string, std::string> families_;
};

// What a rank has done, over all its workers.
struct RankTotals {
  int64_t runs = 0;
  int64_t steps = 0;
  int64_t flops = 0;
  int64_t sent_bytes = 0;
  int64_t input_bytes = 0;
  double running_seconds = 0;
  double waiting_seconds = 0;  // Of those.
  double idle_seconds = 0;
  int64_t weight_bytes = 0;
  int64_t peak_bytes = 0;
  int64_t reserved_bytes = 0;
  int64_t peak_rss_bytes = 0;
  int64_t host_bytes = 0;
  int64_t disk_bytes = 0;
  int64_t cache_lookups = 0;
  int64_t cache_misses = 0;
  int64_t prefetched_rows = 0;

  void add(const wire::DoneT& done);
  // Nothing until an offloaded table has been looked up.
  std::optional<double> cache_hit_rate() const;
  void note_new_worker() { last_ = {}; }
  void publish(Metrics& metrics, const Metrics::Labels& labels) const;

 private:
  wire::DoneT last_;
};

// Answers GET /metrics over plain HTTP, and nothing else. `endpoint` gets the port that the system chose, if it had 0.
Subscription serve_metrics(EventLoop& loop, Endpoint& endpoint, std::function<void(Metrics&)> collect);

}  // namespace meshwright
