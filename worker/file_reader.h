#pragma once

#include "comm/files/data_roots.h"
#include "comm/files/parts.h"
#include "comm/files/remote_files.h"
#include "comm/files/user_file.h"
#include "worker/activity.h"
#include "worker/store.h"

namespace meshwright {

// Gives a rank its pieces of values that lie in files: the user's, or those on any node's shelf.
class FileReader {
 public:
  FileReader(const wire::ConfigureT& setup, int rank, Store& store, Activity& activity);

  // Returns the bytes that it has stored. Throws if a user's file is not the same here, or changes meanwhile.
  int64_t fill(const wire::FillT& order);
  wire::DigestedT digest(const wire::DigestT& order);
  wire::DecodedT decode(const wire::DecodeT& order, const Blob& file);

 private:
  // A Fill's sources, each opened when it is first read.
  struct Opened {
    std::map<int, UserFile> users;
    std::map<int, Descriptor> on_shelf;
    std::map<const wire::PartT*, std::vector<int64_t>> changed_rows;  // For the value that is being filled.
  };

  void read(const wire::FillT& order, int source, int64_t offset, std::span<std::byte> into, Opened& opened);
  const std::vector<int64_t>& changed_rows(const wire::FillT& order, const wire::PartT& part, Opened& opened);
  at::Tensor fill_lazily(const wire::FillT& order, const wire::FillingT& value, const std::vector<FilePart>& parts,
                         const Region& piece, Opened& opened);
  at::Tensor leave_in_place(const wire::FillT& order, const wire::FillingT& value, const Region& piece);
  void apply_changes(const wire::FillT& order, const wire::PartT& part, int64_t row_bytes, int64_t offset,
                     std::span<std::byte> into, Opened& opened);
  void add_term(const std::vector<FilePart>& parts, const Region& piece, DType stored,
                std::optional<Reduction> reduction, const at::Tensor& host);

  int rank_;
  Store& store_;
  Activity& activity_;
  DataRoots roots_;
  std::filesystem::path shelf_;
  RemoteFiles remote_;
};

}  // namespace meshwright
