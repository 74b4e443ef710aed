#include "client/recovery/history.h"

#include <algorithm>

namespace meshwright {
namespace {

// With `auto`, a snapshot's whole time is at most a fiftieth of the time between two, though training goes on in it.
constexpr double kLeastSecondsBetween = 30;
constexpr double kCostsBetween = 50;
// Batches that are dropped soon never leave the nodes' page caches. So a snapshot also comes once they take so many
// times its room, and at least so many bytes.
constexpr int64_t kBatchesForSnapshot = 16;
constexpr int64_t kFewestBatchBytes = int64_t{64} << 20;

}  // namespace

void History::record(const Journal::Entry& entry) {
  if (recording_) journal_.append(entry);
}

// A node keeps its share of the shelved values, and the copies of its neighbour's.
int64_t History::journal_bytes() const {
  return journal_.bytes() + 2 * journal_.shelved_bytes() / std::max<int64_t>(std::ssize(uplink_.roster().nodes), 2);
}

void History::consider_snapshot(const Holdings& holdings, bool ends_step) {
  if (limit_ == 0) return;
  const std::optional<std::string> disk_problem = journal_.await_disk();
  if (disk_problem) give_up(*disk_problem);
  collect(journal_bytes() > limit_);
  if (pending_) return;
  const bool full = journal_bytes() > limit_ || journal_.is_crowded();
  if (full && !problem_.empty()) give_up(problem_);
  // The end of a step has the least to save, so that is waited for up to twice as long.
  const double patience = ends_step ? 1 : 2;
  const double interval =
      pinned_seconds_ > 0 ? pinned_seconds_ : std::max(kLeastSecondsBetween, kCostsBetween * cost_seconds_);
  const bool due = std::chrono::duration<double>(Clock::now() - last_).count() > patience * interval;
  const bool is_worth_it =
      journal_bytes() > limit_ / 2 ||
      journal_.shelved_bytes() > std::max(kFewestBatchBytes, kBatchesForSnapshot * snapshot_.bytes());
  if (due || (problem_.empty() && (full || (ends_step && is_worth_it)))) take_snapshot(holdings);
}

void History::take_snapshot(const Holdings& holdings) {
  recording_ = true;
  journal_.mark();
  std::erase_if(savings_, [](const auto& saving) { return saving.expired(); });
  savings_before_pending_ = savings_.size();
  uplink_.note_save();
  pending_.emplace(next_id_++, uplink_.roster(), holdings.values(), &snapshot_);
  send(*pending_);
}

void History::send(const Snapshot& snapshot) {
  for (const auto& [rank, order] : snapshot.orders()) uplink_.send_to_rank(Message(order, rank));
}

// A lease would make a script that overwrites its own file wait for a whole snapshot, and perhaps for too long.
StoredPtr History::secure(Handle handle, const Holdings::Held& value, const StoredPtr& source) {
  auto is_leased = [&](const Stored::Part& part) { return leases_.take(part.file) && !part.file->has_changed(); };
  if (!recording_ || (!source->may_be_overwritten && std::ranges::all_of(source->parts, is_leased))) return source;
  const StoredPtr copy = shelve(handle, value);
  return copy ? copy : source;
}

StoredPtr History::shelve(Handle handle, const Holdings::Held& value) {
  hear_of_pending(true);  // A rank writes one at a time.
  Snapshot copy(next_id_++, uplink_.roster(), {{handle, value}});
  for (const auto& order : copy.orders()) {
    if (!shelves_twice_) copy.note_uncopied(order.first);
  }
  send(copy);
  const std::map<int, wire::SavedT> answers = uplink_.take_saved(copy.orders().size(), true).value();
  for (const auto& [rank, saved] : answers) {
    copy.note_changes(rank, saved.changed);
    if (saved.problem.empty()) continue;
    notice(concat(copy.roster().name(copy.roster().node_of(rank), rank),
                  " cannot keep the weights that it has loaded or moved until the next snapshot: ", saved.problem));
    if (!saved.written) return nullptr;
    copy.note_uncopied(rank);
    shelves_twice_ = false;
  }
  return std::make_shared<Stored>(copy.stored(handle));
}

void History::replace_changing_files(const Holdings& holdings) {
  auto is_changing = [&] {
    return holds_up_a_writer() || std::ranges::any_of(journal_.files(), &UserFile::has_changed);
  };
  if (!is_changing()) return;
  collect(true);
  leases_.keep_only(journal_.files());
  if (problem_.empty() && !pending_ && is_changing()) take_snapshot(holdings);
  collect(true);
  if (!problem_.empty()) leases_.keep_only({});
}

void History::hear_of_pending(bool waits) {
  if (pending_ && !pending_answers_) pending_answers_ = uplink_.take_saved(pending_->orders().size(), waits);
}

void History::collect(bool waits) {
  auto is_over = [](const auto& saving) { return saving.expired(); };
  if (!pending_ || !std::ranges::all_of(std::span(savings_).first(savings_before_pending_), is_over)) return;
  hear_of_pending(waits);
  const auto answers = std::exchange(pending_answers_, std::nullopt);
  if (!answers) return;
  Snapshot taken = *std::exchange(pending_, std::nullopt);
  last_ = Clock::now();
  cost_seconds_ = 0;
  problem_.clear();
  bool written = true;
  for (const auto& [rank, saved] : *answers) {
    cost_seconds_ = std::max(cost_seconds_, saved.seconds);
    taken.note_changes(rank, saved.changed);
    if (saved.problem.empty()) continue;
    if (written)
      problem_ = concat("the snapshot of ", taken.roster().name(taken.roster().node_of(rank), rank),
                        " failed: ", saved.problem);
    written = written && saved.written;
    taken.note_uncopied(rank);
  }
  // A copy fails first of all when its node is about to be declared lost, and the last snapshot is then the safer one.
  uncopied_in_a_row_ = written && !problem_.empty() ? uncopied_in_a_row_ + 1 : 0;
  if (!written || uncopied_in_a_row_ == 1) {
    if (!written) notice(problem_ + ". A recovery would begin from an earlier one.");
    if (gap_) give_up(*gap_);
    return;
  }
  if (!problem_.empty()) notice(std::exchange(problem_, {}) + ". Losing that node would end the job.");
  wire::SnapshottedT news;
  news.seconds = cost_seconds_;
  news.bytes = taken.bytes();
  news.journal_bytes = journal_.bytes();
  uplink_.tell_launcher(Message(news));
  snapshot_ = std::move(taken);
  journal_.drop_before_mark();
  leases_.keep_only(journal_.files());
  if (recording_) gap_.reset();
  wire::KeepT keep;
  keep.snapshot = snapshot_.id();
  keep.bases = snapshot_.bases();
  uplink_.send_to_nodes(Message(keep));
}

// Training matters more than its insurance.
void History::give_up(const std::string& reason) {
  notice(reason + ". Until the next snapshot, a failure would end the job.");
  gap_ = reason;
  recording_ = false;
  journal_.clear();
  leases_.keep_only({});
}

void History::close_attempt() {
  collect(false);
  pending_.reset();
  pending_answers_.reset();
  shelves_twice_ = true;
  uncopied_in_a_row_ = 0;
  if (gap_) fail(*gap_);
}

void History::notice(const std::string& text) {
  wire::NoticeT news;
  news.text = text;
  uplink_.tell_launcher(Message(std::move(news)));
}

}  // namespace meshwright
