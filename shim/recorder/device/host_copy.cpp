#include "shim/recorder/device/host_copy.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/impl/COW.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <torch/library.h>
#include <unistd.h>

#include <algorithm>

#include "base/descriptor.h"
#include "client/dispatch/heap.h"
#include "comm/control/shared_inputs.h"

namespace meshwright {
namespace {

// Less than this is not worth a system call.
constexpr size_t kFewestReleasedBytes = size_t{1} << 17;
// So much of a mapped file is resident at a time.
constexpr int64_t kCapturePartBytes = int64_t{1} << 24;

// The parameter that this thread is moving, and that will let go of its storage as soon as it has been uploaded.
thread_local const c10::TensorImpl* offered = nullptr;

size_t page_bytes() { return static_cast<size_t>(sysconf(_SC_PAGESIZE)); }

std::span<std::byte> bytes_of(const at::Tensor& dense) {
  return {static_cast<std::byte*>(const_cast<void*>(dense.const_data_ptr())), dense.nbytes()};
}

std::span<std::byte> whole_pages(std::span<std::byte> bytes) {
  const size_t page = page_bytes();
  bytes = bytes.subspan(std::min(-reinterpret_cast<uintptr_t>(bytes.data()) % page, bytes.size()));
  return bytes.first(bytes.size() / page * page);
}

// The kernel's entries for the pages that the bytes touch. None without /proc.
std::vector<uint64_t> page_entries(std::span<const std::byte> bytes) {
  const size_t page = page_bytes();
  const auto start = reinterpret_cast<uintptr_t>(bytes.data());
  std::vector<uint64_t> entries((start + bytes.size() + page - 1) / page - start / page);
  const Descriptor table(open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC));
  const auto wanted = static_cast<ssize_t>(entries.size() * sizeof(uint64_t));
  if (pread(table.get(), entries.data(), wanted, static_cast<off_t>(start / page * sizeof(uint64_t))) != wanted)
    entries.clear();
  return entries;
}

bool is_of_file(uint64_t entry) { return (entry >> 61 & 1) != 0; }
bool is_present_or_swapped(uint64_t entry) { return entry >> 62 != 0; }

// Unmaps the pages that only mirror a file, and so come back unchanged if they are used again. A page of a private
// mapping that has been written to is no longer among them. Without /proc they all stay, which only costs memory.
void release_file_pages(std::span<std::byte> bytes) {
  const std::span<std::byte> pages = whole_pages(bytes);
  const size_t page = page_bytes();
  const std::vector<uint64_t> entries = page_entries(pages);
  for (auto end = entries.begin(); end != entries.end();) {
    const auto start = std::find_if(end, entries.end(), is_of_file);
    end = std::find_if_not(start, entries.end(), is_of_file);
    madvise(pages.data() + (start - entries.begin()) * page, (end - start) * page, MADV_DONTNEED);
  }
}

// Memory from anywhere but PyTorch's own allocator may be a mapped file, or be shared with NumPy or another process.
bool is_foreign_memory(const at::Tensor& tensor) {
  return !tensor.storage().resizable() ||
         !c10::impl::cow::has_simple_data_ptr(*tensor.storage().unsafeGetStorageImpl());
}

bool is_plain_memory(const at::Tensor& tensor) {
  return tensor.is_cpu() && tensor.layout() == at::kStrided && !tensor.is_conj() && !tensor.is_neg() &&
         !tensor._is_zerotensor() && !tensor.key_set().has(c10::DispatchKey::Python) && tensor.is_contiguous();
}

bool can_take_over(const at::Tensor& host, at::ScalarType dtype) {
  return is_plain_memory(host) && !is_foreign_memory(host) && host.storage().use_count() == 1 &&
         host.scalar_type() == dtype && host.nbytes() == host.storage().nbytes();
}

at::Tensor copy_to_keep(const at::Tensor& host, const at::Tensor& copy) {
  if (!is_plain_memory(host) || host.nbytes() < kFewestReleasedBytes || !is_foreign_memory(host)) {
    return copy.copy_(host);
  }
  const int64_t step = kCapturePartBytes / host.element_size();
  for (int64_t start = 0; start < host.numel(); start += step) {
    const at::Tensor part = host.view(-1).slice(0, start, start + step);
    copy.view(-1).slice(0, start, start + step).copy_(part);
    release_file_pages(bytes_of(part));
  }
  return copy;
}

}  // namespace

Blob copy_from_host(const at::Tensor& host, at::ScalarType dtype, bool shares) {
  const bool is_offered = host.unsafeGetTensorImpl() == offered;
  // The memory of a batch serves the next batch. That of a weight, or of the bare bytes that torch.load sends, would
  // only lie idle in malloc's heap.
  const bool is_one_off = is_offered || (dtype == at::kByte && host.dim() == 1);
  if (const auto shared = shares && !is_one_off ? allocate_shared(host.numel() * elementSize(dtype)) : std::nullopt) {
    copy_to_keep(host, at::from_blob(shared->bytes.data(), host.sizes(), dtype));
    return *shared;
  }
  const bool takes_over = is_offered && can_take_over(host, dtype);
  const at::Tensor kept = takes_over ? host : copy_to_keep(host, at::empty(host.sizes(), dtype));
  static HeapTrimmer heap;
  if (is_one_off && !takes_over) heap.count(static_cast<int64_t>(kept.nbytes()));
  const std::span<std::byte> idle =
      is_one_off && kept.nbytes() >= kFewestReleasedBytes ? whole_pages(bytes_of(kept)) : std::span<std::byte>();
  auto release = [idle](const c10::Storage* storage) {
    if (!idle.empty() && storage->use_count() == 1) madvise(idle.data(), idle.size(), MADV_DONTNEED);
    delete storage;
  };
  return {std::shared_ptr<const c10::Storage>(new c10::Storage(kept.storage()), release), bytes_of(kept)};
}

std::optional<Blob> borrow_from_host(const at::Tensor& host) {
  if (!is_plain_memory(host) || host.nbytes() != host.storage().nbytes()) return std::nullopt;
  return Blob{std::make_shared<const c10::Storage>(host.storage()), bytes_of(host)};
}

bool mirrors_file(std::span<const std::byte> bytes) {
  const std::vector<uint64_t> entries = page_entries(bytes);
  auto is_untouched = [](uint64_t entry) { return is_of_file(entry) || !is_present_or_swapped(entry); };
  return !entries.empty() && std::ranges::all_of(entries, is_untouched);
}

TORCH_LIBRARY_FRAGMENT(meshwright, library) {
  library.def("offer_storage(Tensor? parameter) -> ()", [](const std::optional<at::Tensor>& parameter) {
    offered = parameter ? parameter->unsafeGetTensorImpl() : nullptr;
  });
}

}  // namespace meshwright
