// One launch serves the rows of many tables. The words are those of table_rows.cuh.
#include <ATen/Context.h>
#include <ATen/ops/_assert_async.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <c10/util/env.h>

#include <bit>

#include "kernels/common/allocator.h"
#include "kernels/common/batched.h"
#include "kernels/common/renumbering.h"
#include "kernels/cuda/launching.h"
#include "kernels/cuda/target.h"

namespace meshwright {
namespace {

constexpr size_t kWordsOfAccess = 10;
constexpr size_t kWordsOfSorting = 12;

int64_t unit_bytes(int64_t addresses_and_sizes) {
  constexpr int64_t kWord = 4;
  return addresses_and_sizes % kVectorBytes == 0 ? kVectorBytes : (addresses_and_sizes % kWord == 0 ? kWord : 1);
}

class BatchKernel {
 public:
  BatchKernel(Gpu& gpu, const KernelSpec& spec) : gpu_(gpu), spec_(spec) {
    require(members_.size() <= ops::Batched::kMostMembers, "one kernel cannot serve ", members_.size(), " tables");
    if (kind_ == Kind::kDistinct) {
      functions_ = {load("make_keys"), load("list_distinct")};
    } else {
      functions_ = {load(kind_ == Kind::kLookUp              ? "look_up"
                         : spec.output_dtype() == at::kFloat ? "add_to_rows<float>"
                                                             : "add_to_rows<double>")};
    }
  }

  Tensors operator()(Tensors& operands, Scalars scalars) const {
    const Steering into_scratch;
    const at::Tensor faulty = at::zeros({}, spec_.target.options(at::kLong));
    kind_ == Kind::kDistinct ? find_distinct(operands, faulty) : access_rows(operands, scalars, faulty);
    // Where launches wait anyway, the table can be named.
    if (const int64_t number = blocks_ ? faulty.item<int64_t>() : 0; number > 0) {
      throw MemberError(number - 1, std::make_exception_ptr(c10::IndexError("an index is out of range")));
    }
    at::_assert_async(faulty.eq(0), "an index is out of range");
    return {};
  }

 private:
  using Kind = ops::Batched::Kind;

  size_t word_count() const {
    return 1 + (kind_ == Kind::kDistinct ? kWordsOfSorting : kWordsOfAccess) * ops::Batched::kMostMembers;
  }
  Gpu::Function load(const char* function) const {
    return gpu_.load(concat("#include \"kernels/cuda/table_rows.cuh\"\nMESHWRIGHT_KERNEL(", word_count(), ") { ",
                            function, "(words.at); }\n"));
  }
  void launch(Gpu::Function function, Ints words, int64_t threads) const {
    if (threads == 0) return;
    words.resize(word_count());
    gpu_.launch(function, {parts_of(threads, kBlockThreads), std::ssize(members_), kBlockThreads}, words,
                gpu_.stream());
  }

  void access_rows(Tensors& operands, Scalars scalars, const at::Tensor& faulty) const {
    Ints words = {word_of(faulty)};
    int64_t threads = 0;
    for (size_t index = 0; index < members_.size(); ++index) {
      const Op& member = members_[index];
      const auto [in, out] = operands_of_member(operands, members_, index);
      const Buffer& whole = spec_.buffers[member.inputs[0]];
      const bool adds = kind_ == Kind::kAdd;
      const at::Scalar factor = scalar_of(ops::Batched::factor_of(member), scalars);
      if (adds && word_of(out[0]) != word_of(in[0])) out[0].copy_(in[0]);
      // Atomics add in any order.
      if (adds && at::globalContext().deterministicAlgorithms()) {
        const Renumbering renumber(whole, 0, spec_.seat);
        const auto gap = ops::Batched::has_gaps(member) ? std::optional(renumber.size()) : std::nullopt;
        if (out[0].numel() > 0) add_renumbered_rows(out[0], renumber(in[1], gap), in[2], factor);
        continue;
      }
      const at::Tensor& table = adds ? out[0] : in[0] = row_major(in[0]);
      const at::Tensor& ids = in[1] = row_major(in[1]);
      const at::Tensor& listed = adds ? in[2] = row_major(in[2]) : out[0];
      const int64_t row_bytes = table.size(1) * table.element_size();
      const int64_t unit = adds ? table.element_size() : unit_bytes(word_of(table) | word_of(listed) | row_bytes);
      const std::vector<Run> held = whole.piece(spec_.seat)[0];
      words.insert(words.end(), {word_of(ids), ids.element_size(), ids.numel(),
                                 whole.type.shape[0] + (ops::Batched::has_gaps(member) ? 1 : 0), word_of(table),
                                 held.empty() ? 0 : held[0].start, table.size(0), word_of(listed), row_bytes / unit,
                                 adds ? std::bit_cast<int64_t>(factor.toDouble()) : unit});
      threads = std::max(threads, ids.numel() * row_bytes / unit);
    }
    launch(functions_[0], words, threads);
  }

  void find_distinct(Tensors& operands, const at::Tensor& faulty) const {
    int64_t total = 0;
    int64_t threads = 0;
    for (at::Tensor& ids : std::span(operands).first(members_.size())) {
      ids = row_major(ids);
      total += ids.numel();
      threads = std::max(threads, ids.numel());
    }
    auto words_for = [&](const at::Tensor& keys, const at::Tensor& order, const at::Tensor& runs) {
      Ints words = {word_of(faulty)};
      int64_t base = 0;
      int64_t start = 0;
      for (size_t index = 0; index < members_.size(); ++index) {
        const auto [in, out] = operands_of_member(operands, members_, index);
        const int64_t end = ops::Distinct{{members_[index]}}.rows() + 1;
        const int64_t skipped = start * keys.element_size();
        words.insert(words.end(), {word_of(in[0]), in[0].element_size(), in[0].numel(), end, base, start,
                                   word_of(keys) + skipped, word_of(order) + skipped, word_of(runs) + skipped,
                                   word_of(out[0]), out[0].numel(), word_of(out[1])});
        base += end;
        start += in[0].numel();
      }
      return words;
    };
    const at::Tensor keys = at::empty({total}, faulty.options());
    launch(functions_[0], words_for(keys, keys, keys), threads);
    const auto [sorted, order] = keys.sort();
    const at::Tensor runs = sorted.ne(sorted.roll(1)).cumsum(0);
    launch(functions_[1], words_for(sorted, order, runs), threads);
  }

  Gpu& gpu_;
  KernelSpec spec_;
  Kind kind_ = ops::Batched{{spec_.op}}.kind();
  std::vector<Op> members_ = ops::Batched{{spec_.op}}.members();
  std::vector<Gpu::Function> functions_;
  bool blocks_ = c10::utils::get_env("CUDA_LAUNCH_BLOCKING") == "1";
};

}  // namespace

void add_cuda_table_row_kernels(KernelTable& table, Gpu& gpu) {
  table[ops::Batched::kName] = [&gpu](const KernelSpec& spec) { return BatchKernel(gpu, spec); };
}

}  // namespace meshwright
