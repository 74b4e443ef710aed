#include "worker/file_writer.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>
#include <cstring>

#include "comm/files/shelf_files.h"
#include "comm/files/user_file.h"

namespace meshwright {

namespace {

constexpr int64_t kFlushedAtOnce = int64_t{16} << 20;
constexpr mode_t kReadAndWrite = 0666;

// None if the script's folder is not here, or is closed to this worker.
std::shared_ptr<const Descriptor> find_folder(const DataRoots& roots, const std::string& path) try {
  auto folder = std::make_shared<const Descriptor>(roots.open_folder(path));
  return faccessat(folder->get(), ".", W_OK | X_OK, AT_EACCESS) == 0 ? folder : nullptr;
} catch (const Error&) {
  return nullptr;
}

Descriptor create_in(const Descriptor& folder, const std::string& name, mode_t mode) {
  require_plain_name(name);
  Descriptor file(openat(folder.get(), name.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, mode));
  if (!file.valid()) fail(std::strerror(errno));
  fchmod(file.get(), mode);  // It is the script's umask that counts.
  return file;
}

}  // namespace

std::vector<std::span<const std::byte>> FileWriter::pieces_of(const std::vector<int64_t>& handles) {
  std::vector<std::span<const std::byte>> pieces;
  for (const int64_t handle : handles) pieces.push_back(store_.bytes_of(handle));
  return pieces;
}

// Leaves out the rows that a recipe makes or a base has. Once half of a piece would have to be written, all is, as a
// new base.
std::vector<wire::Changed> FileWriter::keep_to_changes(const wire::SaveT& order, Saver::File& file) {
  Offloader* offloader = store_.offloader();
  std::vector<wire::Changed> changed;
  int64_t offset = 0;
  for (size_t index = 0; index < file.pieces.size(); offset += std::ssize(file.pieces[index++])) {
    const at::Tensor& tensor = store_.find(order.handles[index]);
    if (!store_.is_offloaded(tensor) || tensor.dim() == 0) continue;
    const int64_t bytes = std::ssize(file.pieces[index]);
    Saver::Rows rows{.bytes_each = bytes / tensor.size(0)};
    const int64_t listed_bytes = rows.bytes_each + int64_t{sizeof(int64_t)};
    const ChangedRows* changes = offloader->changes_of(tensor);
    ChangedRows::Base base{-1};
    if (const LazyRows* lazy = offloader->lazy_rows_of(tensor)) {
      rows.numbers = lazy->stored_rows();
      for (const int64_t row : rows.numbers) rows.addresses.push_back(lazy->find(row));
      rows.recipe = lazy->recipe->encode();
      rows.owners = lazy->blocks();
    } else if (changes != nullptr && 2 * changes->count() * listed_bytes <= bytes &&
               std::ranges::count(order.bases, changes->base().snapshot) > 0) {
      base = changes->base();
      rows.numbers = changes->list();
      for (const int64_t row : rows.numbers)
        rows.addresses.push_back(static_cast<std::byte*>(tensor.data_ptr()) + row * rows.bytes_each);
    } else {
      if (order.may_be_base) offloader->follow_changes(tensor, {order.snapshot, offset});
      continue;
    }
    const int64_t used = std::ssize(rows.numbers) * listed_bytes + std::ssize(rows.recipe);
    changed.emplace_back(order.handles[index], std::ssize(rows.numbers), base.snapshot, base.offset,
                         std::ssize(rows.recipe), offset + used, bytes - used);
    file.only[index] = std::move(rows);
  }
  return changed;
}

// A lazy table that would not fit its place in the file as a list of rows is made in full.
void FileWriter::settle_crowded(const std::vector<int64_t>& handles) {
  for (const int64_t handle : handles) {
    const at::Tensor& tensor = store_.find(handle);
    const LazyRows* lazy = store_.is_offloaded(tensor) ? store_.offloader()->lazy_rows_of(tensor) : nullptr;
    if (lazy == nullptr) continue;
    const size_t used = lazy->stored() * (lazy->row_bytes + sizeof(int64_t)) + lazy->recipe->encode().size();
    if (2 * used > tensor.nbytes()) store_.settle(handle);
  }
}

void FileWriter::write_snapshot(const wire::SaveT& order) {
  auto open = [this, id = order.snapshot] { return open_on_shelf(shelf_, snapshot_name(id, rank_), Access::kWrite); };
  settle_crowded(order.handles);
  activity_.set_saving(true);
  std::vector<Saver::File> files = {{open, 0, pieces_of(order.handles)}};
  std::vector<wire::Changed> changed = keep_to_changes(order, files[0]);
  saver_.save(std::move(files),
              [this, id = order.snapshot, changed = std::move(changed), start = std::chrono::steady_clock::now()](
                  const std::vector<Descriptor>&, const std::string& problem) {
                activity_.set_saving(false);
                wire::SavedT saved;
                saved.snapshot = id;
                saved.seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
                saved.written = problem.empty();
                saved.problem = problem;
                saved.changed = changed;
                link_.send(Message(std::move(saved), rank_));
              });
}

void FileWriter::write_shards(const wire::WriteShardsT& order) {
  const auto folder = find_folder(roots_, order.folder);
  for (const auto& shard : order.shards) {
    for (const int64_t handle : shard->handles) store_.settle(handle);
  }
  std::vector<Saver::File> files;
  for (const auto& shard : order.shards) {
    auto open = [this, folder, name = shard->name, header = shard->header, mode = order.mode & kReadAndWrite] {
      Descriptor file = folder ? create_in(*folder, name, mode) : open_on_shelf(shelf_, name, Access::kWrite);
      file.write_at(0, std::as_bytes(std::span(header)));
      return file;
    };
    files.push_back({open, std::ssize(shard->header), pieces_of(shard->handles)});
  }
  wire::ShardsWrittenT answer;
  answer.save = order.save;
  answer.on_shelf = !folder;
  activity_.set_saving(true);
  saver_.save(std::move(files), [this, answer](std::vector<Descriptor> written, const std::string& problem) {
    sealing_.post([this, answer = answer, problem,
                   shards = std::make_shared<std::vector<Descriptor>>(std::move(written))]() mutable {
      try {
        require(problem.empty(), problem);
        for (const Descriptor& shard : *shards) answer.sha256.push_back(seal(shard, !answer.on_shelf));
      } catch (const Error& error) {
        answer.problem = answer.on_shelf ? concat(error.what(), ", in ", shelf_.string()) : error.what();
      }
      shards->clear();
      activity_.set_saving(false);
      link_.send(Message(std::move(answer), rank_));
    });
  });
}

// The disk works while the checksum is taken. It is awaited in parts, so that a slow one is not taken for a stall.
std::string FileWriter::seal(const Descriptor& shard, bool makes_durable) {
  int64_t size = 0;
  std::string digest = sha256_of(shard, [&](int64_t offset, int64_t bytes) {
    if (makes_durable && offset % kFlushedAtOnce == 0)
      sync_file_range(shard.get(), offset, kFlushedAtOnce, SYNC_FILE_RANGE_WRITE);
    size = offset + bytes;
    activity_.advance();
  });
  // A failure to write is reported only once, by whichever call waits for it.
  for (int64_t offset = 0; makes_durable && offset < size; offset += kFlushedAtOnce) {
    const bool failed = sync_file_range(shard.get(), offset, kFlushedAtOnce, SYNC_FILE_RANGE_WAIT_BEFORE) != 0;
    if (failed && errno != ENOSYS && errno != EINVAL) fail(std::strerror(errno));
    activity_.advance();
  }
  if (makes_durable && fsync(shard.get()) != 0) fail(std::strerror(errno));
  return digest;
}

}  // namespace meshwright
