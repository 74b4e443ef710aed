#include "ops/fused.h"

#include <algorithm>

#include "ops/registry.h"

namespace meshwright::ops {
namespace {

// They are made in double precision.
int64_t totals_scratch(const Plan& plan, const Op& op) {
  int64_t bytes = 0;
  for (const BufferId id : std::span(op.outputs).last(Fused{{op}}.sums()))
    bytes += product(plan.buffers[id].largest_shape(plan.micro_batches)) * item_size(DType::kFloat64);
  return bytes;
}

void members_follow(const Op& op, ResultOrder& order) {
  const Fused fused{{op}};
  for (int64_t member = 0; member < fused.members() && !fused.elementwise().empty(); ++member)
    order.follow(fused.share(op.inputs, member), fused.share(fused.elementwise(), member));
}

}  // namespace

bool Fused::matches(const Op& op) {
  static const OpName plain(kPlain);
  return op.name == plain || Fused{{op}}.has_sums();
}

bool Fused::has_sums() const {
  static const OpName with_sums(kWithSums);
  return op.name == with_sums;
}

void Fused::add_sums(Op& fused, std::span<const ValueId> sums, const Ints& dims) {
  fused.name = kWithSums;
  std::ranges::copy(sums, fused.outputs.end() - std::ssize(sums));
  fused.args.insert(fused.args.end(), {std::ssize(sums), dims});
}

void Fused::join_members(Op& fused, const Op& other) {
  std::get<TensorListArg>(fused.args[kInputs]).count += static_cast<int>(other.inputs.size());
  std::get<int64_t>(fused.args[kMembers]) += other.arg<int64_t>(kMembers);
  fused.args.insert(fused.args.end(), other.args.begin() + kNumbers, other.args.end());
  fused.inputs.insert(fused.inputs.end(), other.inputs.begin(), other.inputs.end());
  fused.outputs.insert(fused.outputs.end(), other.outputs.begin(), other.outputs.end());
}

void define_fused(Registry& op) {
  op(Fused::kPlain).results(members_follow).traits({kNoScratch});
  op(Fused::kWithSums).results(members_follow).scratch(totals_scratch);
}

}  // namespace meshwright::ops
