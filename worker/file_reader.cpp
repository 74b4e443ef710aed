#include "worker/file_reader.h"

#include <ATen/ops/maximum.h>
#include <ATen/ops/minimum.h>

#include <numeric>

#include "comm/files/jpeg.h"
#include "comm/files/shelf_files.h"
#include "configs/settings.h"
#include "ops/offloading.h"
#include "worker/lazy_filling.h"

namespace meshwright {

namespace {

std::span<std::byte> bytes_in(const at::Tensor& dense) {
  return {static_cast<std::byte*>(dense.data_ptr()), dense.nbytes()};
}

bool has_recipe(const std::unique_ptr<wire::PartT>& part) { return part->recipe_bytes > 0; }

}  // namespace

FileReader::FileReader(const wire::ConfigureT& setup, int rank, Store& store, Activity& activity)
    : rank_(rank),
      store_(store),
      activity_(activity),
      roots_(setup.data_roots),
      shelf_(setup.folder),
      remote_(Secret::from_bytes(setup.key, setup.job), 2 * Settings::parse(setup.settings).recovery.timeout) {}

void FileReader::read(const wire::FillT& order, int source, int64_t offset, std::span<std::byte> into, Opened& opened) {
  const wire::SourceT& from = *order.sources.at(source);
  activity_.advance();
  if (from.file) {
    if (!opened.users.contains(source)) opened.users.try_emplace(source, roots_.open_file(from.file->path), *from.file);
    opened.users.at(source).descriptor().read_at(offset, into);
  } else if (from.node.empty()) {
    if (!opened.on_shelf.contains(source)) opened.on_shelf[source] = open_on_shelf(shelf_, from.name, Access::kRead);
    opened.on_shelf[source].read_at(offset, into);
  } else {
    remote_.read(from.node, from.name, offset, into);
  }
}

const std::vector<int64_t>& FileReader::changed_rows(const wire::FillT& order, const wire::PartT& part,
                                                     Opened& opened) {
  std::vector<int64_t>& numbers = opened.changed_rows[&part];
  if (numbers.empty() && part.changed_rows > 0) {
    numbers.resize(part.changed_rows);
    read(order, part.changes_source, part.changes_offset, std::as_writable_bytes(std::span(numbers)), opened);
    require(std::ranges::is_sorted(numbers), "a snapshot's changed rows are out of order");
  }
  return numbers;
}

// The table is lazy again, with the rows that its parts had stored. A part that had been made in full has all of its.
at::Tensor FileReader::fill_lazily(const wire::FillT& order, const wire::FillingT& value,
                                   const std::vector<FilePart>& parts, const Region& piece, Opened& opened) {
  require(store_.offloader() != nullptr && parts.size() == value.parts.size(), "a stored table cannot be lazy here");
  Offloader& offloader = *store_.offloader();
  store_.make_room(ops::kRecipeScratchBytes);
  auto rows_begin = [](const wire::PartT& part) {
    return part.changes_offset + part.changed_rows * int64_t{sizeof(int64_t)};
  };
  auto row_bytes = [&](const FilePart& part) {
    return shape_of(part.region).at(1) * item_size(static_cast<DType>(value.stored));
  };
  const auto first = std::ranges::find_if(value.parts, has_recipe) - value.parts.begin();
  const wire::PartT& model = *value.parts[first];
  Bytes encoded(model.recipe_bytes);
  read(order, model.changes_source, rows_begin(model) + model.changed_rows * row_bytes(parts[first]), encoded, opened);
  std::shared_ptr<Recipe> recipe = Recipe::decode(encoded, offloader.target());
  // New workers in the old ones' places get their pieces as values of their own.
  if (recipe->whole().shape == value.type->shape) recipe = recipe->for_piece(piece);
  require(recipe->type().shape == shape_of(piece), "a stored table's recipe is for another shape");
  at::Tensor table = offloader.allocate_lazily(std::move(recipe));
  for (size_t index = 0; index < parts.size() && table.numel() > 0; ++index) {
    const wire::PartT& part = *value.parts[index];
    LazyRows& lazy = *offloader.lazy_rows_of(table);
    if (part.recipe_bytes == 0) {
      std::vector<int64_t> all(shape_of(parts[index].region)[0]);
      std::iota(all.begin(), all.end(), 0);
      overlay_rows(lazy, piece, parts[index], all);
      continue;
    }
    auto read_rows = [&](int64_t offset, std::span<std::byte> into) {
      read(order, part.changes_source, rows_begin(part) + offset, into, opened);
    };
    overlay_rows(lazy, piece, {parts[index].region, read_rows}, changed_rows(order, part, opened));
  }
  return table;
}

// Undefined if it is to be copied. A GPU reads its host memory far faster than any file.
at::Tensor FileReader::leave_in_place(const wire::FillT& order, const wire::FillingT& value, const Region& piece) {
  const TensorType type{static_cast<DType>(value.stored), shape_of(piece)};
  Offloader* offloader = store_.offloader();
  auto is_one_run = [](const std::vector<Run>& runs) { return runs.size() == 1; };
  if (!value.in_place || offloader == nullptr || !std::ranges::all_of(piece, is_one_run) ||
      offloader->tiers().has_host_memory_for(type.bytes()))
    return {};
  const wire::PartT& part = *value.parts.at(0);
  const auto& identity = order.sources.at(part.source)->file;
  require(identity && type.rank() == 2 && value.stored == value.type->dtype, "a value cannot be read in place");
  const int64_t item = item_size(type.dtype);
  const int64_t stride = value.type->shape[1] * item;
  InPlace source{{roots_.open_file(identity->path), *identity},
                 part.offset + piece[0][0].start * stride + piece[1][0].start * item,
                 type.shape[1] * item,
                 stride,
                 type.shape[0]};
  return offloader->allocate_in_place(type.shape, static_cast<at::ScalarType>(type.dtype),
                                      std::make_shared<InPlace>(std::move(source)));
}

// The changed rows ascend, so those within a stretch of the part follow each other.
void FileReader::apply_changes(const wire::FillT& order, const wire::PartT& part, int64_t row_bytes, int64_t offset,
                               std::span<std::byte> into, Opened& opened) {
  const std::vector<int64_t>& numbers = changed_rows(order, part, opened);
  const int64_t end = offset + std::ssize(into);
  const auto first = std::ranges::lower_bound(numbers, offset / row_bytes);
  const std::span within(first, std::ranges::upper_bound(numbers, (end - 1) / row_bytes));
  if (within.empty()) return;
  std::vector<std::byte> rows(within.size() * row_bytes);
  const int64_t start = part.changes_offset + std::ssize(std::as_bytes(std::span(numbers)));
  read(order, part.changes_source, start + (first - numbers.begin()) * row_bytes, rows, opened);
  for (int64_t index = 0; index < std::ssize(within); ++index) {
    const int64_t row = within[index] * row_bytes;
    const int64_t from = std::max(row, offset);
    std::copy_n(&rows[index * row_bytes + from - row], std::min(row + row_bytes, end) - from, &into[from - offset]);
  }
}

int64_t FileReader::fill(const wire::FillT& order) {
  Opened opened;
  int64_t bytes = 0;
  for (const auto& value : order.values) {
    const TensorType type = from_wire(*value->type);
    const Placement placement = from_wire(*value->placement);
    validate(placement.layout, type.shape, placement.mesh);
    store_.release(value->handle);
    if (!placement.mesh.contains(rank_)) continue;
    const auto stored = static_cast<DType>(value->stored);
    require(is_known(stored), "a stored value has an unknown type");
    std::map<int, std::vector<FilePart>> terms = {{0, {}}};
    opened.changed_rows.clear();
    for (const auto& part : value->parts) {
      const Region region = unflatten(part->region, type.shape);
      const Shape shape = shape_of(region);
      require(part->changed_rows == 0 ||
                  (part->changed_rows > 0 && !shape.empty() && product(shape) > 0 && part->changed_rows <= shape[0]),
              "a stored part has more changed rows than rows");
      terms[part->term].push_back({region, [&, shape](int64_t offset, std::span<std::byte> into) {
                                     read(order, part->source, part->offset + offset, into, opened);
                                     if (part->changed_rows > 0 && !into.empty())
                                       apply_changes(order, *part, product(shape) / shape[0] * item_size(stored),
                                                     offset, into, opened);
                                   }});
    }
    const Region piece = piece_of(type.shape, placement.layout, placement.mesh, rank_);
    if (std::ranges::any_of(value->parts, has_recipe)) {
      store_.put(value->handle, fill_lazily(order, *value, terms[0], piece, opened), value->weight);
      continue;
    }
    if (const at::Tensor table = leave_in_place(order, *value, piece); table.defined()) {
      store_.put(value->handle, table, value->weight);
      continue;
    }
    const at::Tensor tensor = store_.allocate({type.dtype, shape_of(piece)});
    const at::Tensor host = store_.staging_for(tensor);
    for (const auto& [term, parts] : terms)
      add_term(parts, piece, stored, term == 0 ? std::nullopt : std::optional(Reduction{value->reduction}), host);
    for (const auto& entry : opened.users) entry.second.require_unchanged();
    if (!host.is_same(tensor)) tensor.copy_(host, /*non_blocking=*/true);
    store_.put(value->handle, tensor, value->weight);
    bytes += static_cast<int64_t>(tensor.nbytes());
  }
  return bytes;
}

void FileReader::add_term(const std::vector<FilePart>& parts, const Region& piece, DType stored,
                          std::optional<Reduction> reduction, const at::Tensor& host) {
  const auto dtype = static_cast<at::ScalarType>(stored);
  if (!reduction && dtype == host.scalar_type() && !store_.is_offloaded(host))
    return assemble(piece, stored, parts, bytes_in(host));
  int64_t done = 0;
  for (const Region& chunk : chunks_of(piece, stored)) {
    const int64_t count = product(shape_of(chunk));
    const Blob buffer = Blob::allocate(count * item_size(stored));  // The pool may have no room besides the piece.
    assemble(chunk, stored, parts, buffer.bytes);
    at::Tensor read = tensor_at(buffer.bytes.data(), {count}, {1}, dtype);
    at::Tensor target = host.view(-1).narrow(0, std::exchange(done, done + count), count);
    if (!reduction) {
      target.copy_(read);
    } else if (reduction == Reduction::kSum) {
      target.add_(read);
    } else {
      reduction == Reduction::kMax ? at::maximum_out(target, target, read) : at::minimum_out(target, target, read);
    }
    store_.note_progress(host);
  }
}

wire::DigestedT FileReader::digest(const wire::DigestT& order) {
  wire::DigestedT answer;
  for (const auto& identity : order.files) {
    try {
      const UserFile file(roots_.open_file(identity->path), *identity);
      std::string digest = sha256_of(file.descriptor(), [this](int64_t, int64_t) { activity_.advance(); });
      answer.sha256.push_back(std::move(digest));
    } catch (const Error&) {
      answer.sha256.emplace_back();
    }
  }
  return answer;
}

wire::DecodedT FileReader::decode(const wire::DecodeT& order, const Blob& file) {
  wire::DecodedT answer;
  answer.handle = order.handle;
  try {
    const Shape& shape = order.shape;
    const Blob pixels = Blob::allocate(product(shape));
    decode_jpeg(file.bytes, shape.at(0), pixels.bytes);
    const at::Tensor tensor = store_.allocate({DType::kUInt8, shape});
    const at::Tensor host = store_.staging_for(tensor);
    host.copy_(tensor_at(pixels.bytes.data(), shape, {1, shape.at(2) * shape[0], shape[0]}, at::kByte));
    if (!host.is_same(tensor)) tensor.copy_(host, /*non_blocking=*/true);
    store_.put(order.handle, tensor);
  } catch (const Error& error) {
    answer.problem = error.what();
  }
  return answer;
}

}  // namespace meshwright
