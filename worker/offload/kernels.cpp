#include "worker/offload/kernels.h"

#include <ATen/ops/empty.h>

#include <numeric>

#include "kernels/common/allocator.h"
#include "kernels/common/renumbering.h"
#include "ops/indexing.h"
#include "ops/offloading.h"

namespace meshwright {
namespace {

// On a GPU this waits for the ids, as the host decides what the cache holds.
Kernel cached_rows_kernel(const KernelSpec& spec, Offloader& offloader) {
  const Renumbering renumber(spec.input(0), 0, spec.seat);
  const bool is_lookup = ops::is<ops::Embedding>(spec.op);
  return [=, &offloader, adds = ops::is<ops::AddListedRows>(spec.op),
          least_bytes = ops::least_cache_bytes(spec.input(0))](Tensors& in, Scalars) -> Tensors {
    at::Tensor table = std::move(in[0]);
    const at::Tensor result =
        adds ? at::Tensor() : at::empty(shape_of_rows(table, in[1]), offloader.target().options(table.scalar_type()));
    const Steering into_scratch;
    const at::Tensor listed = renumber(in[1].cpu(), is_lookup ? std::nullopt : std::optional(renumber.size()));
    const std::span rows(listed.const_data_ptr<int64_t>(), listed.numel());
    if (adds) {
      if (table.numel() == 0) return {table};
      if (table.use_count() > 1) table = offloader.clone(table);
      offloader.prepare_to_change(table);
      offloader.cache_of(table, least_bytes).add(rows, in[ops::AddListedRows::kRows]);
      offloader.note_changes(table, rows);
      return {table};
    }
    const int64_t misses = offloader.cache_of(table, least_bytes).take(rows, result.view({-1, table.size(1)}));
    if (is_lookup) offloader.count(std::ssize(rows) - std::ranges::count(rows, Renumbering::kElsewhere), misses);
    return {result};
  };
}

class Streamer {
 public:
  Streamer(const KernelSpec& spec, Offloader& offloader)
      : spec_(spec), offloader_(offloader), formula_(fills_results(spec.op) ? make_kernel(spec) : nullptr) {}

  Tensors operator()(Tensors& in, Scalars scalars) const {
    const Shape shape = spec_.output_shape();
    Tensors results = put_off(in, scalars);
    if (!results.empty()) return results;
    for (size_t index = 0; index < spec_.op.outputs.size(); ++index)
      results.push_back(offloader_.allocate(shape, spec_.output_dtype(index)));
    if (product(shape) == 0) return results;
    for (const at::Tensor& input : in) offloader_.settle(input);
    const int64_t step = std::max<int64_t>(ops::kStreamedBytes / ops::row_bytes(spec_.output()), 1);
    for (int64_t first = 0; first < shape[0]; first += step) {
      const Run rows{first, std::min(step, shape[0] - first)};
      const Tensors parts = formula_ ? compute(in, rows, scalars) : draw(rows, scalars);
      for (size_t index = 0; index < parts.size(); ++index)
        offloader_.offload_rows(parts[index], results[index], first);
    }
    return results;
  }

 private:
  Tensors compute(const Tensors& in, Run rows, Scalars scalars) const {
    Shape shape = spec_.output_shape();
    shape[0] = rows.length;
    auto part = [&](at::ScalarType dtype) { return at::empty(shape, spec_.target.options(dtype)); };
    Tensors operands = in;
    for (at::Tensor& operand : operands) {
      if (!offloader_.holds(operand)) continue;
      const at::Tensor whole = std::exchange(operand, part(operand.scalar_type()));
      offloader_.fetch_rows(whole, rows.start, operand);
    }
    Tensors results;
    for (size_t index = 0; index < spec_.op.outputs.size(); ++index)
      operands.push_back(results.emplace_back(part(spec_.output_dtype(index))));
    formula_(operands, scalars);
    return results;
  }

  Tensors draw(Run rows, Scalars scalars) const {
    std::vector<int64_t> positions(rows.length);
    std::iota(positions.begin(), positions.end(), rows.start);
    Region part = spec_.output().piece(spec_.seat);
    part[0] = runs_at(part[0], positions);
    return {draw_rows(spec_.op, spec_.output(), part, spec_.target, scalars)};
  }

  // Empty unless all of it can wait. A GPU fills its host memory quickly, and reads that far faster than the disk.
  Tensors put_off(const Tensors& in, Scalars scalars) const {
    const Buffer& model = spec_.output();
    if (!ops::may_be_lazy(model) || (in.empty() && offloader_.tiers().has_host_memory_for(model.largest_bytes(1))))
      return {};
    std::vector<const Recipe*> inputs;
    for (const at::Tensor& input : in) {
      const LazyRows* lazy = offloader_.lazy_rows_of(input);
      if (lazy == nullptr || lazy->stored() > 0) return {};
      inputs.push_back(lazy->recipe.get());
    }
    Tensors results;
    for (size_t index = 0; index < spec_.op.outputs.size(); ++index) {
      std::shared_ptr<Recipe> recipe = Recipe::extend(spec_, index, inputs, scalars);
      if (!recipe || !ops::may_be_lazy(spec_.output(index))) return {};
      results.push_back(offloader_.allocate_lazily(std::move(recipe)));
    }
    return results;
  }

  KernelSpec spec_;
  Offloader& offloader_;
  Kernel formula_;
};

}  // namespace

Kernel offloaded_kernel(const KernelSpec& spec, Offloader& offloader) {
  return ops::is<ops::RowAccess>(spec.op) ? cached_rows_kernel(spec, offloader) : Streamer(spec, offloader);
}

}  // namespace meshwright
