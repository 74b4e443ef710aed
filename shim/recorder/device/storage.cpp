#include "shim/recorder/device/storage.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include <c10/util/ScopeExit.h>
#include "shim/recorder/device/host_copy.h"
#include "shim/recorder/device/mapped_files.h"
#include "shim/recorder/device/memory_use.h"
#include "shim/recorder/device/python.h"
#include "shim/recorder/device/recorder.h"
#include "shim/recorder/device/spell.h"

namespace meshwright {
namespace {

struct CountedCell : Cell {
  explicit CountedCell(size_t bytes) : claim(static_cast<int64_t>(bytes)) {}
  MemoryUse::Claim claim;
  std::shared_ptr<Cell> owner;  // The storage's hold on it.
};

void delete_cell(void* cell) { std::exchange(static_cast<CountedCell*>(static_cast<Cell*>(cell))->owner, nullptr); }

// Libraries tell storages apart by address, so each gets one of its own, in a range that no process can map.
void* unusable_address(size_t bytes) {
  constexpr uintptr_t kRange = uintptr_t{1} << 54;
  constexpr uintptr_t kAlignment = 256;
  static std::atomic<uintptr_t> used = 0;
  const uintptr_t offset = used.fetch_add((bytes + kAlignment - 1) / kAlignment * kAlignment) % kRange;
  return bytes == 0 ? nullptr : reinterpret_cast<void*>(kRange + offset);  // NOLINT(performance-no-int-to-ptr)
}

class MeshAllocator : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    const auto cell = std::make_shared<CountedCell>(bytes);
    cell->owner = cell;
    return {unusable_address(bytes), cell->owner.get(), delete_cell, c10::Device(kMesh, 0)};
  }
  void copy_data(void*, const void*, size_t) const override {
    TORCH_CHECK_NOT_IMPLEMENTED(false, "A mesh tensor's memory is on the workers, and cannot be copied by address.");
  }
};

c10::Storage new_storage(size_t bytes) {
  return {c10::Storage::use_byte_size_t(), static_cast<int64_t>(bytes), mesh_allocator(), true};
}

Geometry flat_geometry(DType dtype, size_t bytes) {
  if (bytes % item_size(dtype) != 0) dtype = DType::kUInt8;
  return Geometry::row_major({dtype, {static_cast<int64_t>(bytes) / item_size(dtype)}});
}

void hold_upload(Cell& cell, Blob row_major, const Geometry& base) {
  const auto value = std::make_shared<Value>(intern(base));
  value->upload = {std::move(row_major)};
  cell.assign(value, value->geometry);
}

// torch.load sends bare bytes. Giving them the type of their first reader lets them be split like any other upload.
void give_type(Cell& cell, const at::Tensor& reader) {
  Blob bytes = cell.value()->upload.value().whole;
  if (!covers_storage(reader)) {
    const Geometry flat = flat_geometry(dtype_of(reader.scalar_type()), bytes.bytes.size());
    if (flat.dtype != DType::kUInt8) hold_upload(cell, std::move(bytes), flat);
    return;
  }
  if (!reader.is_contiguous()) {
    const at::ScalarType dtype = reader.scalar_type();
    bytes = copy_from_host(at::from_blob(bytes.bytes.data(), reader.sizes(), reader.strides(), dtype), dtype);
  }
  hold_upload(cell, std::move(bytes), geometry_of(reader));
}

thread_local int borrowings = 0;
thread_local std::map<const Value*, std::weak_ptr<Value>> borrowed;

// Null unless the workers have taken the bytes from their file.
ValuePtr load_from_file(const Blob& bytes, const TensorType& stored_type, DType dtype) {
  const StoredPtr stored = find_in_file(bytes.bytes, stored_type);
  if (!stored) return nullptr;
  if (Recorder::get().computes()) return Recorder::get().load(dtype, stored);
  // Under `meshwright plan` no file changes, and the model may be far larger than this machine's memory.
  // Elements that would have to be cast are left out, and read as placeholders.
  const auto value = std::make_shared<Value>(intern(Geometry::row_major({dtype, stored_type.shape})));
  value->upload = {dtype == stored_type.dtype ? bytes : Blob()};
  return value;
}

bool is_bare_bytes(const at::Tensor& tensor) { return tensor.scalar_type() == at::kByte && tensor.dim() == 1; }

void copy_borrowed(Value& value) {
  if (!value.upload) return;
  const std::span<std::byte> bytes = value.upload->whole.bytes;
  value.upload = {copy_from_host(at::from_blob(bytes.data(), {std::ssize(bytes)}, at::kByte), at::kByte)};
}

}  // namespace

void check_device(c10::Device device) {
  TORCH_CHECK(device.index() <= 0, "There is no device ", device, ". The whole cluster is the one device mesh:0.");
}

c10::Allocator* mesh_allocator() {
  static MeshAllocator allocator;
  return &allocator;
}

bool has_cell(const at::Tensor& tensor) {
  return tensor.has_storage() &&
         tensor.storage().unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().get_deleter() == delete_cell;
}

Cell& cell_of(const c10::Storage& storage) {
  auto* cell = storage.data_ptr().cast_context<Cell>(delete_cell);
  TORCH_CHECK(cell != nullptr, "This storage was not made by the mesh device.");
  return *cell;
}

DType dtype_of(at::ScalarType type) {
  const auto dtype = static_cast<DType>(type);
  TORCH_CHECK_NOT_IMPLEMENTED(is_known(dtype), "The mesh device has no tensors of type ", type, ".");
  return dtype;
}

Geometry geometry_of(const at::Tensor& tensor) {
  return {dtype_of(tensor.scalar_type()), tensor.sizes().vec(), tensor.strides().vec(), tensor.storage_offset()};
}

bool has_geometry(const at::Tensor& tensor, const Geometry& geometry) {
  return static_cast<DType>(tensor.scalar_type()) == geometry.dtype && tensor.storage_offset() == geometry.offset &&
         tensor.sizes().equals(geometry.sizes) && tensor.strides().equals(geometry.strides);
}

bool covers_storage(const at::Tensor& tensor) {
  return tensor.nbytes() == tensor.storage().nbytes() && tensor.is_non_overlapping_and_dense();
}

at::Tensor without_repeats(at::Tensor tensor) {
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (tensor.stride(dim) == 0 && tensor.size(dim) > 1) tensor = tensor.narrow(dim, 0, 1);
  }
  return tensor;
}

at::Tensor tensor_over(const c10::Storage& storage, const Geometry& geometry) {
  at::Tensor tensor = at::detail::make_tensor_base<c10::TensorImpl>(
      c10::Storage(storage), c10::DispatchKeySet(c10::DispatchKey::PrivateUse1),
      c10::scalarTypeToTypeMeta(static_cast<at::ScalarType>(geometry.dtype)));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(geometry.sizes, geometry.strides, geometry.offset);
  return tensor;
}

at::Tensor new_tensor(const Geometry& geometry) {
  const size_t bytes = at::detail::computeStorageNbytes(geometry.sizes, geometry.strides, item_size(geometry.dtype));
  return tensor_over(new_storage(bytes), geometry);
}

void resize_storage(const c10::Storage& storage, size_t bytes) {
  const c10::Storage old = new_storage(storage.nbytes());
  Cell& cell = cell_of(storage);
  const bool has_contents = cell.value() && old.nbytes() > 0 && bytes > 0;
  cell_of(old).assign(cell.value(), cell.base());
  storage.set_data_ptr_noswap(mesh_allocator()->allocate(bytes));
  storage.set_nbytes(bytes);
  if (!has_contents) return;
  const Geometry common = flat_geometry(cell_of(old).base()->dtype, std::min(bytes, old.nbytes()));
  tensor_over(storage, common).copy_(tensor_over(old, common));
}

at::Tensor upload(const at::Tensor& host, at::ScalarType dtype) {
  // What came before a large one has most likely prepared it.
  constexpr int64_t kNotableBytes = 16 << 10;
  const ScriptTimes::Line line = line_at(current_site());
  ScriptTimes& times = ScriptTimes::of_process();
  const bool is_large = host.numel() * host.element_size() >= kNotableBytes;
  times.reach(line, is_large ? ScriptTimes::Cause::kInputs : ScriptTimes::Cause::kOwnCode);
  const auto charge = c10::make_scope_exit([&] { times.charge(ScriptTimes::Cause::kInputs, line); });
  const Geometry geometry = Geometry::row_major({dtype_of(dtype), host.sizes().vec()});
  const TensorType host_type{static_cast<DType>(host.scalar_type()), geometry.sizes};
  std::optional<Blob> mapped = is_known(host_type.dtype) ? borrow_from_host(host) : std::nullopt;
  if (mapped && !is_bare_bytes(host)) {
    if (const ValuePtr value = load_from_file(*mapped, host_type, geometry.dtype)) return tensor_of(value);
  }
  const bool borrows =
      borrowings > 0 && mapped && is_bare_bytes(host) && dtype == at::kByte && find_in_file(mapped->bytes, host_type);
  if (!borrows) mapped.reset();  // A parameter's memory is taken over only if nothing else refers to it.
  at::Tensor tensor = new_tensor(geometry);
  Cell& cell = cell_of(tensor);
  hold_upload(cell, mapped ? *mapped : copy_from_host(host, dtype, Recorder::get().shares_inputs()), geometry);
  if (borrows) borrowed[cell.value().get()] = cell.value();
  return tensor;
}

at::Tensor tensor_of(const ValuePtr& value) {
  at::Tensor tensor = new_tensor(*value->geometry);
  cell_of(tensor).assign(value, value->geometry);
  return tensor;
}

void begin_borrowing() { ++borrowings; }

void end_borrowing() {
  --borrowings;
  for (const auto& entry : std::exchange(borrowed, {})) {
    if (const ValuePtr value = entry.second.lock()) copy_borrowed(*value);
  }
}

void type_borrowed(const at::Tensor& tensor) {
  if (borrowed.empty()) return;
  Cell& cell = cell_of(tensor);
  const auto entry = borrowed.extract(cell.value().get());
  const ValuePtr bare = entry ? entry.mapped().lock() : nullptr;
  if (!bare || !bare->upload) return;
  const Blob bytes = bare->upload->whole;
  const Geometry base =
      covers_storage(tensor) ? geometry_of(tensor) : flat_geometry(dtype_of(tensor.scalar_type()), bytes.bytes.size());
  const bool is_row_major = !covers_storage(tensor) || tensor.is_contiguous();
  const ValuePtr value = is_row_major ? load_from_file(bytes, base.type(), base.dtype) : nullptr;
  if (value) cell.assign(value, intern(base));
  if (!value || bare->holders > 0) copy_borrowed(*bare);
}

void note_parameter(const at::Tensor& tensor) {
  if (is_parameter(tensor.unsafeGetTensorImpl()->pyobj_slot()->load_pyobj())) cell_of(tensor).mark_weight();
}

Cell& prepare_to_read(const at::Tensor& tensor) {
  Cell& cell = cell_of(tensor);
  const size_t bytes = tensor.storage().nbytes();
  if (!cell.value()) {  // Memory that was never written reads as zeros.
    const Geometry base =
        covers_storage(tensor) ? geometry_of(tensor) : flat_geometry(dtype_of(tensor.scalar_type()), bytes);
    if (bytes == 0) hold_upload(cell, Blob::allocate(0), base);
    tensor_over(tensor.storage(), base).zero_();
  } else if (cell.value()->upload && !cell.value()->upload->stored && cell.base()->dtype == DType::kUInt8 &&
             cell.base()->sizes.size() == 1 && tensor.scalar_type() != at::kByte) {
    give_type(cell, tensor);
  }
  note_parameter(tensor);
  return cell;
}

}  // namespace meshwright
