#pragma once

#include <deque>
#include <mutex>
#include <thread>

#include "client/dispatch/stored.h"
#include "client/dispatch/uplink.h"

namespace meshwright {

// The script's connections to its loaders on the nodes, all on one thread of their own. Any thread may call it.
class LoaderLinks {
 public:
  // The file on a shelf that holds a batch's large tensors.
  struct Batch {
    std::vector<Stored::Copy> copies;
    std::shared_ptr<const void> lease;
  };
  enum class Ending : uint8_t { kNone, kRefused, kLost };
  struct News {
    int64_t link = 0;
    Blob data;
    Batch batch;
    Ending ending = Ending::kNone;  // A loader that is lost with its node may be started on another.
    std::string reason;
  };

  // The uplink is held only weakly by the batches, which it may itself hold.
  LoaderLinks(const std::shared_ptr<Uplink>& uplink, bool copies_batches);
  LoaderLinks(const LoaderLinks&) = delete;
  LoaderLinks& operator=(const LoaderLinks&) = delete;
  ~LoaderLinks();

  // Starts a loader on the job's nodes in turn. Returns the link, and the node's name.
  std::pair<int64_t, std::string> open();
  void send(int64_t link, Blob data);
  // Its loader ends.
  void close(int64_t link);
  // An eventfd, from which one can be read for each piece of news. A thread that waits there can end with its process.
  int bell() const { return bell_.get(); }
  std::optional<News> receive();

 private:
  struct Link {
    int node = 0;  // Its id.
    Endpoint endpoint;
    OwnedChannel channel;
    std::vector<Blob> unsent;
  };

  void adopt(int64_t link, std::shared_ptr<Channel> channel, const Refusal& refusal);
  void pass_on(Link& link);
  void hear(int64_t link, Message message);
  void end(int64_t link, Ending ending, const std::string& reason);
  void follow_roster();
  void tell(News news);

  Uplink& uplink_;
  std::weak_ptr<Uplink> weak_uplink_;
  bool copies_batches_;
  std::atomic<int64_t> next_link_ = 0;

  Descriptor bell_;
  EventLoop loop_;
  Roster roster_;
  std::map<std::string, int> ids_;  // Of every node that has been on a roster, by its endpoint.
  std::map<int64_t, Link> links_;
  Subscription ticks_;

  std::mutex mutex_;  // Guards the news.
  std::deque<News> news_;
  std::thread thread_;
};

}  // namespace meshwright
