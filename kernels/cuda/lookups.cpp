// One launch looks up the rows of many tables.
#include <ATen/ops/_assert_async.h>
#include <ATen/ops/ones.h>

#include "kernels/common/allocator.h"
#include "kernels/cuda/launching.h"
#include "kernels/cuda/target.h"

namespace meshwright {
namespace {

// As in lookups.cuh.
constexpr size_t kWordsOfTable = 10;
constexpr size_t kWords = 1 + kWordsOfTable * ops::Embeddings::kMostTables;

int64_t grain_of(int64_t addresses_and_sizes) {
  constexpr int64_t kWord = 4;
  return addresses_and_sizes % kVectorBytes == 0 ? kVectorBytes : (addresses_and_sizes % kWord == 0 ? kWord : 1);
}

Kernel lookups_kernel(Gpu& gpu, const KernelSpec& spec) {
  const size_t tables = spec.op.outputs.size();
  require(tables <= ops::Embeddings::kMostTables, "one kernel cannot look up ", tables, " tables");
  Ints firsts;
  for (size_t table = 0; table < tables; ++table) {
    const std::vector<Run> held = spec.input(2 * table).piece(spec.seat)[0];
    firsts.push_back(held.empty() ? 0 : held[0].start);
  }
  const Gpu::Function function = gpu.load(
      concat("#include \"kernels/cuda/lookups.cuh\"\nMESHWRIGHT_KERNEL(", kWords, ") { look_up(words.at); }\n"));
  return [=, &gpu](Tensors& in, Scalars) {
    const Steering into_scratch;
    const at::Tensor in_range = at::ones({}, spec.target.options(at::kBool));
    Ints words = {word_of(in_range)};
    int64_t most_threads = 0;
    for (size_t member = 0; member < tables; ++member) {
      const at::Tensor& result = in[2 * tables + member];
      if (result.numel() == 0) continue;
      const at::Tensor& table = in[2 * member] = row_major(in[2 * member]);
      const at::Tensor& ids = in[2 * member + 1] = row_major(in[2 * member + 1]);
      const int64_t row_bytes = table.size(1) * table.element_size();
      const int64_t grain = grain_of(word_of(table) | word_of(result) | row_bytes);
      words.insert(words.end(),
                   {word_of(table), word_of(ids), word_of(result), ids.element_size(), ids.numel(), row_bytes, grain,
                    firsts[member], table.size(0), spec.input(2 * member).type.shape[0]});
      most_threads = std::max(most_threads, ids.numel() * row_bytes / grain);
    }
    if (most_threads == 0) return Tensors();
    const auto members = static_cast<int64_t>(words.size() / kWordsOfTable);
    words.resize(kWords);
    gpu.launch(function, {parts_of(most_threads, kBlockThreads), members, kBlockThreads}, words, gpu.stream());
    at::_assert_async(in_range, "an index is out of range");
    return Tensors();
  };
}

}  // namespace

void add_cuda_lookup_kernels(KernelTable& table, Gpu& gpu) {
  table[ops::Embeddings::kName] = std::bind_front(lookups_kernel, std::ref(gpu));
}

}  // namespace meshwright
