#include "client/files/loader_links.h"
#include <sys/eventfd.h>

namespace meshwright {

LoaderLinks::LoaderLinks(const std::shared_ptr<Uplink>& uplink, bool copies_batches)
    : uplink_(*uplink),
      weak_uplink_(uplink),
      copies_batches_(copies_batches),
      bell_(eventfd(0, EFD_CLOEXEC | EFD_SEMAPHORE)),
      ticks_(loop_.every(kTick, [this] { follow_roster(); })),
      thread_([this] { loop_.run(); }) {}

LoaderLinks::~LoaderLinks() {
  loop_.stop();
  thread_.join();
}

void LoaderLinks::follow_roster() {
  std::string failure;
  try {
    const wire::RosterT newest = uplink_.newest_roster();
    if (newest.attempt == roster_.attempt) return;
    roster_ = from_wire(newest);
    for (size_t node = 0; node < newest.nodes.size(); ++node) ids_[newest.nodes[node]] = newest.ids[node];
  } catch (const Error& error) {
    failure = error.what();
  }
  for (auto next = links_.begin(); next != links_.end();) {
    const auto& [number, link] = *next++;
    if (!failure.empty()) {
      end(number, Ending::kRefused, failure);
    } else if (!roster_.find(link.node)) {
      end(number, Ending::kLost, "it has left the job");
    }
  }
}

std::pair<int64_t, std::string> LoaderLinks::open() {
  const wire::RosterT terms = uplink_.newest_roster();
  const int64_t link = next_link_++;
  const size_t node = link % terms.nodes.size();
  loop_.post([this, link, id = terms.ids[node], endpoint = Endpoint::parse(terms.nodes[node]),
              key = Secret::from_bytes(terms.key, terms.job)] {
    follow_roster();
    links_[link] = {id, endpoint};
    connect(loop_, endpoint, key, std::bind_front(&LoaderLinks::adopt, this, link));
  });
  return {link, terms.nodes[node]};
}

void LoaderLinks::adopt(int64_t link, std::shared_ptr<Channel> channel, const Refusal& refusal) {
  OwnedChannel owned(std::move(channel));
  if (!links_.contains(link)) return;
  if (!owned) return end(link, Ending::kLost, refusal.text);
  owned->start([this, link](Message message) { hear(link, std::move(message)); },
               [this, link](const std::string& reason) { end(link, Ending::kLost, reason); });
  owned->send(Message(wire::StartLoaderT()));
  links_[link].channel = std::move(owned);
  pass_on(links_[link]);
}

void LoaderLinks::send(int64_t link, Blob data) {
  loop_.post([this, link, data = std::move(data)] {
    if (!links_.contains(link)) return;
    links_[link].unsent.push_back(data);
    pass_on(links_[link]);
  });
}

void LoaderLinks::pass_on(Link& link) {
  if (!link.channel) return;
  wire::LoaderDataT head;
  const std::optional<size_t> node = roster_.find(link.node);
  if (node && copies_batches_ && roster_.nodes.size() > 1)
    head.buddy = concat(roster_.nodes[(*node + 1) % roster_.nodes.size()]);
  for (Blob& data : std::exchange(link.unsent, {})) link.channel->send(Message(head, -1, std::move(data)));
}

void LoaderLinks::close(int64_t link) {
  loop_.post([this, link] { links_.erase(link); });
}

void LoaderLinks::hear(int64_t link, Message message) {
  if (const auto* failure = message.as<wire::FailureT>()) return end(link, Ending::kRefused, failure->text);
  const auto* head = message.as<wire::LoaderDataT>();
  require(head != nullptr, "a loader sends no ", message.name());
  News news{link, std::move(message.payload)};
  if (!head->file.empty()) {
    news.batch.copies = {{links_[link].node, links_[link].endpoint, head->file}};
    if (!head->buddy.empty())
      news.batch.copies.push_back({ids_.at(head->buddy), Endpoint::parse(head->buddy), head->file});
    wire::DiscardT order;
    order.name = head->file;
    news.batch.lease = std::shared_ptr<const Message>(new Message(order), [weak = weak_uplink_](const Message* owned) {
      if (const auto uplink = weak.lock()) uplink->send_to_nodes(*owned);
      delete owned;
    });
  }
  tell(std::move(news));
}

void LoaderLinks::end(int64_t link, Ending ending, const std::string& reason) {
  tell({.link = link, .ending = ending, .reason = reason});
  links_.erase(link);
}

void LoaderLinks::tell(News news) {
  const std::lock_guard lock(mutex_);
  news_.push_back(std::move(news));
  eventfd_write(bell_.get(), 1);
}

std::optional<LoaderLinks::News> LoaderLinks::receive() {
  const std::lock_guard lock(mutex_);
  if (news_.empty()) return std::nullopt;
  News news = std::move(news_.front());
  news_.pop_front();
  return news;
}

}  // namespace meshwright
