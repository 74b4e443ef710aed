#pragma once

#include <deque>
#include <map>
#include <optional>
#include <set>

#include "comm/transports/verbs/connection.h"
#include "comm/transports/verbs/settings.h"

namespace meshwright::verbs {

// A send or a receive. It must stay where it is until it has finished or its peer is closed.
struct Message {
  int peer = 0;
  std::span<std::byte> bytes;
  std::shared_ptr<const ibv_mr> region;  // Holds the bytes. Null for a small message.
  bool finished = false;
};

// All traffic with one rank.
//
// For each receive, the receiver sends an offer. A large message is then written straight into the offered memory, and
// a letter behind it says so. A small one travels in a letter, and may go ahead of its offer while few others have.
// Every letter is read as it comes, so a message waits only for its own offer, and never for another lane.
//
// Offers and small messages have a connection of their own. Behind large writes they would stall the other direction.
class Peer {
 public:
  struct Ends {
    Connection::End letters;
    Connection::End bulk;
  };

  Peer(Device& device, int rank, const Settings& settings);

  // The most requests that one peer's connections hold.
  static int requests(const Settings& settings) { return 2 * (settings.letter_credits + settings.bulk_credits); }
  static int rank_of(const ibv_wc& completion) { return Connection::owner_of(completion) / 2; }
  Ends ends() const { return {letters_->end(), bulk_->end()}; }
  void connect(const Ends& other, const Address& address);

  bool is_small(size_t bytes) const { return sizeof(Head) + bytes <= letter_bytes_; }
  void send(int lane, Message& message);
  void receive(int lane, Message& message);

  // None of these throws. What goes wrong becomes the peer's failure, which matters only to unfinished messages: a rank
  // that has done its part may leave.
  void complete(const ibv_wc& completion);
  void post_waiting();
  void probe();
  // Once it returns, the device touches no message's bytes.
  void close();

  // Some message waits for the peer to act, which no timeout of the device would end.
  bool awaited() const { return !unoffered_.empty() || !receives_.empty() || !outbox_.empty() || !written_.empty(); }
  bool idle() const { return letters_->idle() && bulk_->idle(); }
  // Empty if there has been none.
  const std::string& failure() const { return failure_; }

 private:
  // Both ends give a message the same one.
  struct Name {
    int64_t lane;
    int64_t index;
    auto operator<=>(const Name&) const = default;
  };
  enum class Kind : uint64_t { kOffer, kBytes, kWritten };
  // Each letter begins with one.
  struct Head {
    Kind kind;
    Name name;
    uint64_t size;
    Remote place;  // Of an offer for a large message.
  };
  struct Outgoing {
    Head head;
    Message* message = nullptr;  // Null for an offer.
    size_t written = 0;
  };

  template <class Work>
  void attempt(Work work);
  void note_failure(const std::string& reason);
  void read(std::span<const std::byte> letter);
  void take_offer(const Head& offer);
  void start(const Head& offer, Message& message);
  static void deliver(const Name& name, std::span<const std::byte> bytes, Message& message);
  static void check_size(const Name& name, size_t sent, size_t expected);
  static void post_letters(Connection& connection, std::deque<Outgoing>& queue);
  void post_write();

  Device& device_;
  Settings settings_;
  size_t letter_bytes_;
  std::string failure_;

  std::map<int, int64_t> sends_by_lane_;
  std::map<Name, Head> offers_;                      // For sends that have not begun.
  std::map<Name, Message*> unoffered_;               // Sends that wait for their offers.
  std::set<Name> ahead_;                             // Sends that did not.
  std::deque<Outgoing> outbox_;                      // Offers and small messages.
  std::map<int64_t, std::deque<Outgoing>> writing_;  // Large messages, by lane.
  int64_t last_lane_ = 0;                            // That wrote.
  std::deque<Outgoing> written_;                     // Large messages whose letters have yet to follow them.

  std::map<int, int64_t> receives_by_lane_;
  std::map<Name, Message*> receives_;
  std::map<Name, std::vector<std::byte>> early_;  // Small messages whose receives have not begun.

  // Empty once closed.
  std::optional<Connection> letters_;
  std::optional<Connection> bulk_;
};

}  // namespace meshwright::verbs
