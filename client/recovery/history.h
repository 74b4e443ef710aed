#pragma once

#include "client/dispatch/journal.h"
#include "client/dispatch/ticket.h"
#include "client/dispatch/uplink.h"
#include "client/recovery/snapshot.h"
#include "comm/files/file_leases.h"

namespace meshwright {

// The last whole snapshot and the journal since then, which together give the workers' state. It decides when to take
// the next, and lets go of the last only once that is whole on every node.
class History {
 public:
  History(Uplink& uplink, const Ticket& ticket)
      : uplink_(uplink),
        limit_(ticket.settings.recovery.max_restarts > 0 ? ticket.settings.recovery.journal_limit : 0),
        pinned_seconds_(ticket.settings.recovery.snapshot_every.value_or(0)),
        recording_(limit_ > 0) {}

  void record(const Journal::Entry& entry);
  // After each run. It waits only if the journal is at its limit.
  void consider_snapshot(const Holdings& holdings, bool ends_step);
  void take_snapshot(const Holdings& holdings);
  // What the journal should name for a value that has just been loaded from files: those, if no writer can come
  // unnoticed, or else a copy that the nodes keep until the next snapshot.
  StoredPtr secure(Handle handle, const Holdings::Held& value, const StoredPtr& source);
  // It is a snapshot of that one value, so its files go when a later one is whole. Null if the nodes cannot keep it.
  StoredPtr shelve(Handle handle, const Holdings::Held& value);
  // Any thread may call it. Someone waits to write to a file that the journal names.
  bool holds_up_a_writer() const { return leases_.hold_up_a_writer(); }
  // If such a file is about to change, or has changed, it waits for a snapshot to replace that.
  void replace_changing_files(const Holdings& holdings);
  // The journal so far is kept for as long as that lives, so that a recovery can begin its checkpoint again.
  void keep_journal_for(std::weak_ptr<const void> saving) { savings_.push_back(std::move(saving)); }
  // The workers have gone. Takes their snapshot if they had finished it, and throws if there is no way back.
  void close_attempt();

  std::vector<Journal::Entry> retract(int64_t run) { return journal_.retract(run); }

  const Snapshot& snapshot() const { return snapshot_; }
  const Journal& journal() const { return journal_; }

 private:
  using Clock = std::chrono::steady_clock;

  int64_t journal_bytes() const;
  void send(const Snapshot& snapshot);
  void hear_of_pending(bool waits);
  void collect(bool waits);
  void give_up(const std::string& reason);
  void notice(const std::string& text);

  Uplink& uplink_;
  int64_t limit_;
  double pinned_seconds_;
  Journal journal_;
  FileLeases leases_;
  Snapshot snapshot_;
  std::optional<Snapshot> pending_;
  std::optional<std::map<int, wire::SavedT>> pending_answers_;
  std::vector<std::weak_ptr<const void>> savings_;
  size_t savings_before_pending_ = 0;
  int64_t next_id_ = 0;
  Clock::time_point last_ = Clock::now();
  double cost_seconds_ = 0;
  std::string problem_;  // The last snapshot's.
  int uncopied_in_a_row_ = 0;
  bool shelves_twice_ = true;  // Until a node has not reached the next, which may take long to find.
  bool recording_;
  std::optional<std::string> gap_;  // Why the journal does not reach back to the snapshot.
};

}  // namespace meshwright
