// The rows of a large table miss every cache, so these loops ask for each well before they need it.
#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>

#include <boost/sort/spreadsort/integer_sort.hpp>
#include <cstring>

#include "kernels/common/renumbering.h"
#include "kernels/cpu/target.h"
#include "ops/indexing.h"

namespace meshwright {
namespace {

constexpr int64_t kRowsAhead = 16;
constexpr int64_t kCacheLine = 64;
constexpr int64_t kMostPrefetched = 8 * kCacheLine;  // The processor follows a longer row by itself.
constexpr int64_t kBytesPerThread = 1 << 17;

// Calls `visit` with each position in the list, and with its row of the table or null.
template <class Visit>
void for_each_listed_row(const at::Tensor& table, std::span<const int64_t> rows, Visit visit) {
  auto* const start = static_cast<std::byte*>(table.data_ptr());
  const int64_t stride = table.stride(0) * table.element_size();
  const int64_t prefetched = std::min(table.size(1) * table.element_size(), kMostPrefetched);
  for (int64_t index = 0; index < std::ssize(rows); ++index) {
    if (index + kRowsAhead < std::ssize(rows) && rows[index + kRowsAhead] >= 0) {
      for (int64_t offset = 0; offset < prefetched; offset += kCacheLine)
        __builtin_prefetch(start + rows[index + kRowsAhead] * stride + offset);
    }
    visit(index, rows[index] < 0 ? nullptr : start + rows[index] * stride);
  }
}

std::span<const int64_t> numbers_in(const at::Tensor& dense) {
  return {dense.const_data_ptr<int64_t>(), static_cast<size_t>(dense.numel())};
}

Kernel prefetching_lookup(const KernelSpec& spec, Kernel plain) {
  const Renumbering renumber(spec.input(0), 0, spec.seat);
  const auto gap = ops::is<ops::TakeListedRows>(spec.op) ? std::optional(renumber.size()) : std::nullopt;
  return [=, plain = std::move(plain)](Tensors& in, Scalars scalars) {
    if (in[0].stride(1) != 1 || in[0].size(1) == 0) return plain(in, scalars);
    const at::Tensor rows = renumber(in[1], gap);
    const at::Tensor result = at::empty(shape_of_rows(in[0], in[1]), in[0].options());
    const int64_t bytes = in[0].size(1) * in[0].element_size();
    at::parallel_for(0, rows.numel(), kBytesPerThread / bytes + 1, [&](int64_t begin, int64_t end) {
      std::byte* out = static_cast<std::byte*>(result.data_ptr()) + begin * bytes;
      for_each_listed_row(
          in[0], numbers_in(rows).subspan(begin, end - begin), [&](int64_t index, const std::byte* row) {
            row == nullptr ? std::memset(out + index * bytes, 0, bytes) : std::memcpy(out + index * bytes, row, bytes);
          });
    });
    return Tensors{result};
  };
}

template <class Real>
Kernel prefetching_add(const KernelSpec& spec, Kernel plain) {
  return [plain = std::move(plain), renumber = Renumbering(spec.input(0), 0, spec.seat)](Tensors& in, Scalars scalars) {
    if (!in[0].is_contiguous() || in[2].stride(1) != 1) return plain(in, scalars);
    const at::Tensor table = writable(std::move(in[0]));
    const at::Tensor rows = renumber(in[1], renumber.size());
    const Real* terms = in[2].const_data_ptr<Real>();
    for_each_listed_row(table, numbers_in(rows),
                        [&, width = table.size(1), stride = in[2].stride(0)](int64_t index, std::byte* row) {
                          if (row == nullptr) return;
                          auto* sums = reinterpret_cast<Real*>(row);
                          std::transform(sums, sums + width, terms + index * stride, sums, std::plus());
                        });
    return Tensors{table};
  };
}

// A radix sort of each id with its position below it.
Kernel distinct_by_radix(const KernelSpec& spec, Kernel plain) {
  const int64_t gap = ops::Distinct{{spec.op}}.rows();
  const int shift = std::bit_width(static_cast<uint64_t>(spec.input_shape(0)[0]));
  if (shift + std::bit_width(static_cast<uint64_t>(gap)) > 63) return plain;
  return [=, count = spec.output_shape(0)[0]](Tensors& in, Scalars) {
    Tensors results = {at::empty({count}, at::kLong).fill_(gap), at::empty(in[0].sizes(), at::kLong)};
    const auto ids = in[0].accessor<const int64_t, 1>();
    std::vector<int64_t> keys(ids.size(0));
    for (int64_t index = 0; index < ids.size(0); ++index) {
      TORCH_CHECK_INDEX(ids[index] >= 0 && ids[index] <= gap, "index ", ids[index], " is out of range for size ", gap);
      keys[index] = ids[index] << shift | index;
    }
    boost::sort::spreadsort::integer_sort(keys.begin(), keys.end());
    auto* const each_once = results[0].data_ptr<int64_t>();
    auto* const places = results[1].data_ptr<int64_t>();
    int64_t found = 0;
    for (const int64_t key : keys) {
      const int64_t id = key >> shift;
      if (id != gap && (found == 0 || each_once[found - 1] != id)) each_once[found++] = id;
      places[key - (id << shift)] = id == gap ? count : found - 1;
    }
    return results;
  };
}

}  // namespace

void add_cpu_table_row_kernels(KernelTable& table) {
  for (const char* name : {ops::Embedding::kName, ops::TakeListedRows::kName})
    table[name] = [plain = table.at(name)](const KernelSpec& spec) { return prefetching_lookup(spec, plain(spec)); };
  table[ops::AddListedRows::kName] = [plain = table.at(ops::AddListedRows::kName)](const KernelSpec& spec) {
    if (spec.output_dtype() == at::kFloat) return prefetching_add<float>(spec, plain(spec));
    return spec.output_dtype() == at::kDouble ? prefetching_add<double>(spec, plain(spec)) : plain(spec);
  };
  table[ops::Distinct::kName] = [](const KernelSpec& spec) {
    return distinct_by_radix(spec, aten_kernel(spec.op, spec.target));
  };
}

}  // namespace meshwright
