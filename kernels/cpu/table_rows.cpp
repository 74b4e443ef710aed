// The rows of a large table miss every cache, so these loops ask for each well before they need it.
#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>

#include <boost/sort/spreadsort/integer_sort.hpp>
#include <cstring>

#include "kernels/common/batched.h"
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

bool has_dense_rows(const at::Tensor& table) { return table.stride(1) == 1 && table.size(1) > 0; }

void look_up(const at::Tensor& table, const at::Tensor& rows, const at::Tensor& result) {
  const int64_t bytes = table.size(1) * table.element_size();
  at::parallel_for(0, rows.numel(), kBytesPerThread / bytes + 1, [&](int64_t begin, int64_t end) {
    std::byte* out = static_cast<std::byte*>(result.data_ptr()) + begin * bytes;
    for_each_listed_row(table, numbers_in(rows).subspan(begin, end - begin), [&](int64_t index, const std::byte* row) {
      row == nullptr ? std::memset(out + index * bytes, 0, bytes) : std::memcpy(out + index * bytes, row, bytes);
    });
  });
}

template <class Real>
void add_to_rows(const at::Tensor& table, const at::Tensor& rows, const at::Tensor& terms, Real factor) {
  const Real* first = terms.const_data_ptr<Real>();
  for_each_listed_row(table, numbers_in(rows),
                      [=, width = table.size(1), stride = terms.stride(0)](int64_t index, std::byte* row) {
                        if (row == nullptr) return;
                        auto* sums = reinterpret_cast<Real*>(row);
                        std::transform(sums, sums + width, first + index * stride, sums,
                                       [=](Real sum, Real term) { return sum + factor * term; });
                      });
}

void add_to_rows(const at::Tensor& table, const at::Tensor& rows, const at::Tensor& terms, const at::Scalar& factor) {
  if (table.scalar_type() == at::kFloat) return add_to_rows(table, rows, terms, factor.toFloat());
  add_to_rows(table, rows, terms, factor.toDouble());
}

// A radix sort of each id with its position below it, or where they are too long for one word, a sort of the pairs.
void find_distinct(const at::Tensor& list, int64_t gap, const at::Tensor& ascending, const at::Tensor& where) {
  const auto ids = list.accessor<const int64_t, 1>();
  const int shift = std::bit_width(static_cast<uint64_t>(ids.size(0)));
  const bool fits = shift + std::bit_width(static_cast<uint64_t>(gap)) < 64;
  std::vector<int64_t> keys(ids.size(0));
  for (int64_t index = 0; index < ids.size(0); ++index) {
    TORCH_CHECK_INDEX(ids[index] >= 0 && ids[index] <= gap, "index ", ids[index], " is out of range for size ", gap);
    keys[index] = (fits ? ids[index] << shift : 0) | index;
  }
  if (fits) {
    boost::sort::spreadsort::integer_sort(keys.begin(), keys.end());
  } else {
    std::ranges::sort(keys, {}, [&](int64_t index) { return ids[index]; });
  }
  const std::span each_once(ascending.data_ptr<int64_t>(), ascending.numel());
  auto* const places = where.data_ptr<int64_t>();
  int64_t found = 0;
  for (const int64_t key : keys) {
    const int64_t index = key & ((int64_t{1} << shift) - 1);
    if (ids[index] != gap && (found == 0 || each_once[found - 1] != ids[index])) each_once[found++] = ids[index];
    places[index] = ids[index] == gap ? std::ssize(each_once) : found - 1;
  }
  std::ranges::fill(each_once.subspan(found), gap);
}

Kernel prefetching_lookup(const KernelSpec& spec, Kernel plain) {
  const Renumbering renumber(spec.input(0), 0, spec.seat);
  const auto gap = ops::is<ops::TakeListedRows>(spec.op) ? std::optional(renumber.size()) : std::nullopt;
  return [=, plain = std::move(plain)](Tensors& in, Scalars scalars) {
    if (!has_dense_rows(in[0])) return plain(in, scalars);
    const at::Tensor rows = renumber(in[1], gap);
    const at::Tensor result = at::empty(shape_of_rows(in[0], in[1]), in[0].options());
    look_up(in[0], rows, result);
    return Tensors{result};
  };
}

Kernel prefetching_add(const KernelSpec& spec, Kernel plain) {
  if (spec.output_dtype() != at::kFloat && spec.output_dtype() != at::kDouble) return plain;
  return [plain = std::move(plain), renumber = Renumbering(spec.input(0), 0, spec.seat)](Tensors& in, Scalars scalars) {
    if (!in[0].is_contiguous() || !has_dense_rows(in[2])) return plain(in, scalars);
    const at::Tensor table = writable(std::move(in[0]));
    add_to_rows(table, renumber(in[1], renumber.size()), in[2], at::Scalar(1));
    return Tensors{table};
  };
}

Kernel distinct_by_radix(const KernelSpec& spec) {
  return [gap = ops::Distinct{{spec.op}}.rows(), shape = spec.output_shape()](Tensors& in, Scalars) {
    Tensors results = {at::empty(shape, at::kLong), at::empty(in[0].sizes(), at::kLong)};
    find_distinct(in[0], gap, results[0], results[1]);
    return results;
  };
}

// Only a lookup can be divided among threads within a table, so for the others each thread takes whole tables.
Kernel batch_kernel(const KernelSpec& spec) {
  using enum ops::Batched::Kind;
  const ops::Batched batch{{spec.op}};
  std::vector<Renumbering> renumberings;
  for (const Op& member : batch.members()) renumberings.emplace_back(spec.buffers[member.inputs[0]], 0, spec.seat);
  return [renumberings, kind = batch.kind(), members = batch.members()](Tensors& operands, Scalars scalars) {
    auto for_members = [&](bool in_parallel, auto work) {
      at::parallel_for(0, std::ssize(members), in_parallel ? 1 : std::ssize(members), [&](int64_t begin, int64_t end) {
        for (int64_t index = begin; index < end; ++index) {
          try {
            const MemberOperands own = operands_of_member(operands, members, index);
            work(index, own.inputs, own.results);
          } catch (const c10::Error&) {
            throw MemberError(index, std::current_exception());
          }
        }
      });
    };
    using Own = std::span<at::Tensor>;
    if (kind == kDistinct) {
      for_members(true, [&](size_t index, Own in, Own out) {
        find_distinct(in[0], ops::Distinct{{members[index]}}.rows(), out[0], out[1]);
      });
      return Tensors();
    }
    for_members(false, [&](size_t index, Own in, Own out) {
      const Renumbering& renumber = renumberings[index];
      in[1] = renumber(in[1], ops::Batched::has_gaps(members[index]) ? std::optional(renumber.size()) : std::nullopt);
      if (out[0].numel() == 0) return;
      if (kind == kLookUp) return look_up(has_dense_rows(in[0]) ? in[0] : row_major(in[0]), in[1], out[0]);
      if (!has_dense_rows(in[2])) in[2] = row_major(in[2]);
      if (out[0].data_ptr() != in[0].data_ptr()) out[0].copy_(in[0]);
    });
    if (kind == kLookUp) return Tensors();
    for_members(true, [&](size_t index, Own in, Own out) {
      add_to_rows(out[0], in[1], in[2], scalar_of(ops::Batched::factor_of(members[index]), scalars));
    });
    return Tensors();
  };
}

}  // namespace

void add_cpu_table_row_kernels(KernelTable& table) {
  for (const char* name : {ops::Embedding::kName, ops::TakeListedRows::kName})
    table[name] = [plain = table.at(name)](const KernelSpec& spec) { return prefetching_lookup(spec, plain(spec)); };
  table[ops::AddListedRows::kName] = [plain = table.at(ops::AddListedRows::kName)](const KernelSpec& spec) {
    return prefetching_add(spec, plain(spec));
  };
  table[ops::Distinct::kName] = distinct_by_radix;
  table[ops::Batched::kName] = batch_kernel;
}

}  // namespace meshwright
