// An entry is the length of its fields, the fields as they lie in memory, and then its uploads. Only the process that
// wrote it reads it, so the format has no version.
#include "client/dispatch/journal.h"

#include <cstring>
#include <list>
#include <set>

#include "client/dispatch/spool.h"

namespace meshwright {
namespace {

constexpr int64_t kCrowded = int64_t{96} << 20;
constexpr size_t kMostOpenFiles = 4096;

template <class Field>
concept Plain = std::is_trivially_copyable_v<Field>;

class FieldWriter {
 public:
  template <class... Fields>
  explicit FieldWriter(const Fields&... fields) : bytes_(sizeof(int64_t)) {
    (put(fields), ...);
  }

  Blob finish() {
    const int64_t length = std::ssize(bytes_) - int64_t{sizeof length};
    std::memcpy(bytes_.data(), &length, sizeof length);
    return Blob::of(std::move(bytes_));
  }

 private:
  template <Plain Field>
  void put(const Field& field) {
    add(std::as_bytes(std::span(&field, 1)));
  }
  template <Plain Field>
  void put(const std::vector<Field>& fields) {
    put(fields.size());
    add(std::as_bytes(std::span(fields)));
  }
  void add(std::span<const std::byte> bytes) { bytes_.insert(bytes_.end(), bytes.begin(), bytes.end()); }

  Bytes bytes_;
};

class FieldReader {
 public:
  explicit FieldReader(Blob fields) : rest_(std::move(fields)) {}

  template <class... Fields>
  void read(Fields&... fields) {
    (take(fields), ...);
  }

 private:
  template <Plain Field>
  void take(Field& field) {
    fill(std::as_writable_bytes(std::span(&field, 1)));
  }
  template <Plain Field>
  void take(std::vector<Field>& fields) {
    size_t count = 0;
    take(count);
    fields.resize(count);
    fill(std::as_writable_bytes(std::span(fields)));
  }
  void fill(std::span<std::byte> bytes) {
    std::ranges::copy(rest_.bytes.first(bytes.size()), bytes.begin());
    rest_.bytes = rest_.bytes.subspan(bytes.size());
  }

  Blob rest_;
};

}  // namespace

// The entries that share a file.
class Journal::Volume {
 public:
  Spool& spool() { return spool_; }
  int64_t bytes() const { return spool_.size() - start_ + forgotten_bytes_; }
  int64_t shelved_bytes() const { return shelved_bytes_; }
  const std::set<std::shared_ptr<const UserFile>>& files() const { return files_; }
  int64_t forgotten_bytes() const { return forgotten_bytes_; }
  void start_at(int64_t offset) {
    start_ = offset;
    files_.clear();
    shelved_bytes_ = 0;
    stored_.erase(stored_.begin(), stored_.lower_bound(offset));
    for (const auto& entry : stored_) count(*entry.second);
  }

  void append(const Ran& ran) {
    const Order& order = ran.order;
    std::vector<UploadPlace> uploads;
    for (const auto& [input, upload] : order.uploads) uploads.push_back(place_of(upload, input));
    write(Kind::kRan, &*jobs_.emplace(order.program, ran.plan).first, order.run, order.inputs, order.outputs,
          order.scalars, order.math, order.sizes, uploads);
    for (const auto& upload : order.uploads) spool_.append(upload.second.whole);
  }
  void append(const Released& released) { write(Kind::kReleased, released.handles); }
  void append(const Forgot& forgot) {
    write(Kind::kForgot, forgot.segments, forgot.plans);
    forgotten_bytes_ += forgot.bytes;
  }
  void append(const Saw& saw) {
    write(Kind::kSaw, &*places_.emplace(saw.value.type, saw.value.placement).first, saw.handle, saw.bytes);
  }
  void append(const Parked& parked) {
    write(Kind::kParked, &*places_.emplace(parked.value.type, parked.value.placement).first, parked.handle,
          place_of(parked.source));
    spool_.append(parked.source.whole);
  }
  void append(const Saving& saving) { write(Kind::kSaving, &savings_.emplace_back(saving)); }

  void for_each(const std::function<void(const Entry&)>& visit) const {
    for (int64_t offset = skip_gaps(start_); offset < spool_.size(); offset = skip_gaps(offset)) visit(read(offset));
  }

  // Adds to `retracted`. If that has entries already, the run was in an earlier volume.
  void retract(int64_t run, std::vector<Entry>& retracted) {
    std::optional<int64_t> first;
    for (int64_t offset = skip_gaps(start_); offset < spool_.size(); offset = skip_gaps(offset)) {
      const int64_t start = offset;
      Entry entry = read(offset);
      const auto* ran = std::get_if<Ran>(&entry);
      if (retracted.empty() && (ran == nullptr || ran->order.run != run)) continue;
      first = first.value_or(start);
      retracted.push_back(std::move(entry));
    }
    if (first) gaps_[*first] = spool_.size();
  }

 private:
  enum class Kind : uint8_t { kRan, kReleased, kForgot, kSaw, kParked, kSaving };
  struct UploadPlace {
    size_t input;
    int64_t bytes;
    const StoredPtr* stored;
  };
  using Job = std::pair<std::shared_ptr<const Program>, std::shared_ptr<const KnownPlan>>;
  using Place = std::pair<TensorType, Placement>;

  void count(const Stored& stored) {
    for (const Stored::Part& part : stored.parts) {
      if (part.file) files_.insert(part.file);
    }
    shelved_bytes_ += stored.is_on_shelves() ? stored.type.bytes() : 0;
  }

  UploadPlace place_of(const Upload& upload, size_t input = 0) {
    if (!upload.stored) return {input, std::ssize(upload.whole.bytes), nullptr};
    count(*upload.stored);
    return {input, 0, &stored_.emplace(spool_.size(), upload.stored)->second};
  }

  template <class... Fields>
  void write(const Fields&... fields) {
    spool_.append(FieldWriter(fields...).finish());
  }

  int64_t skip_gaps(int64_t offset) const {
    const auto gap = gaps_.find(offset);
    return gap == gaps_.end() ? offset : skip_gaps(gap->second);
  }

  // Moves the offset to the next entry.
  Entry read(int64_t& offset) const {
    auto next = [&](int64_t bytes) { return spool_.read(std::exchange(offset, offset + bytes), bytes); };
    auto next_upload = [&](const UploadPlace& place) {
      return place.stored != nullptr ? Upload{{}, *place.stored} : Upload{next(place.bytes)};
    };
    int64_t length = 0;
    FieldReader(next(sizeof length)).read(length);
    FieldReader fields(next(length));
    Kind kind{};
    fields.read(kind);
    if (kind == Kind::kRan) {
      const Job* job = nullptr;
      Order order;
      std::vector<UploadPlace> uploads;
      fields.read(job, order.run, order.inputs, order.outputs, order.scalars, order.math, order.sizes, uploads);
      order.program = job->first;
      for (const UploadPlace& upload : uploads) order.uploads[upload.input] = next_upload(upload);
      return Ran{std::move(order), job->second};
    }
    if (kind == Kind::kReleased) {
      Released released;
      fields.read(released.handles);
      return released;
    }
    if (kind == Kind::kForgot) {
      Forgot forgot;
      fields.read(forgot.segments, forgot.plans);
      return forgot;
    }
    if (kind == Kind::kSaving) {
      const Saving* saving = nullptr;
      fields.read(saving);
      return *saving;
    }
    const Place* place = nullptr;
    if (kind == Kind::kParked) {
      Handle handle = 0;
      UploadPlace source{};
      fields.read(place, handle, source);
      return Parked{handle, {.type = place->first, .placement = place->second, .parked = true}, next_upload(source)};
    }
    Saw saw;
    fields.read(place, saw.handle, saw.bytes);
    saw.value = {place->first, place->second};
    return saw;
  }

  Spool spool_;
  int64_t start_ = 0;
  std::map<int64_t, int64_t> gaps_;  // From the start to the end of what has been retracted.
  int64_t forgotten_bytes_ = 0;
  // What many entries share stays in memory, and they point to it.
  std::set<Job> jobs_;
  std::set<Place> places_;
  std::list<Saving> savings_;
  std::multimap<int64_t, StoredPtr> stored_;  // By their entries' offsets.
  std::set<std::shared_ptr<const UserFile>> files_;
  int64_t shelved_bytes_ = 0;
};

Journal::Journal() : latest_(std::make_unique<Volume>()) {}
Journal::~Journal() = default;

void Journal::append(const Entry& entry) {
  std::visit([&](const auto& each) { latest_->append(each); }, entry);
}

void Journal::for_each(const std::function<void(const Entry&)>& visit) const {
  if (earlier_) earlier_->for_each(visit);
  latest_->for_each(visit);
}

std::vector<Journal::Entry> Journal::retract(int64_t run) {
  std::vector<Entry> retracted;
  if (earlier_) earlier_->retract(run, retracted);
  latest_->retract(run, retracted);
  return retracted;
}

int64_t Journal::bytes() const { return latest_->bytes() + (earlier_ ? earlier_->bytes() : 0); }

int64_t Journal::shelved_bytes() const { return latest_->shelved_bytes() + (earlier_ ? earlier_->shelved_bytes() : 0); }

std::vector<std::shared_ptr<const UserFile>> Journal::files() const {
  std::vector all(latest_->files().begin(), latest_->files().end());
  if (earlier_) all.insert(all.end(), earlier_->files().begin(), earlier_->files().end());
  return all;
}

bool Journal::is_crowded() const {
  return latest_->forgotten_bytes() + (earlier_ ? earlier_->forgotten_bytes() : 0) > kCrowded ||
         latest_->files().size() > kMostOpenFiles;
}

std::optional<std::string> Journal::await_disk() { return latest_->spool().await_disk(); }

void Journal::mark() {
  if (!earlier_) earlier_ = std::exchange(latest_, std::make_unique<Volume>());
  mark_ = latest_->spool().size();
}

void Journal::drop_before_mark() {
  earlier_.reset();
  latest_->start_at(mark_);
}

void Journal::clear() {
  earlier_.reset();
  latest_ = std::make_unique<Volume>();
  mark_ = 0;
}

}  // namespace meshwright
