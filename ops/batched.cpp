#include "ops/batched.h"

#include <algorithm>

#include "ops/indexing.h"
#include "ops/registry.h"

namespace meshwright::ops {
namespace {

// Both have the arguments (table, dim, ids), and the second also (rows, factor).
struct IndexSelect : View {
  static constexpr const char* kName = "aten::index_select";
};
struct IndexAdd : View {
  static constexpr const char* kName = "aten::index_add";
};

constexpr size_t kOwnArgs = 3;

Batched::Kind kind_by_name(const Op& member) {
  if (is<Distinct>(member)) return Batched::Kind::kDistinct;
  return is<AddListedRows>(member) || is<IndexAdd>(member) ? Batched::Kind::kAdd : Batched::Kind::kLookUp;
}

// Operands are copied into order, and ids into 64 bits. A GPU's sort takes several copies of those.
int64_t batch_scratch(const Plan& plan, const Op& op) {
  constexpr int64_t kCopiesToSort = 8;
  const bool sorts = Batched{{op}}.kind() == Batched::Kind::kDistinct;
  int64_t bytes = Block::kAlignment;
  for (const BufferId id : op.inputs) {
    const Buffer& buffer = plan.buffers[id];
    const int64_t copies = is_floating(buffer.type.dtype) ? (buffer.strides.empty() ? 0 : 1)
                           : sorts                        ? kCopiesToSort
                                                          : 2;
    bytes += copies * Block::aligned(largest_bytes(plan, id));
  }
  return bytes;
}

}  // namespace

std::optional<Batched::Kind> Batched::kind_of(const std::vector<Buffer>& buffers, const Op& member) {
  if (is<Distinct>(member)) return Kind::kDistinct;
  const bool has_dim = is<IndexSelect>(member) || is<IndexAdd>(member);
  if (!is<RowAccess>(member) && !(has_dim && member.arg<int64_t>(1) == 0)) return std::nullopt;
  const TensorType& table = buffers[member.inputs[RowAccess::kTable]].type;
  const bool is_list = !has_dim || buffers[member.inputs[RowAccess::kIds]].type.shape.size() == 1;
  const Kind kind = kind_by_name(member);
  const bool adds_halves = kind == Kind::kAdd && item_size(table.dtype) == 2;
  const bool suits = table.shape.size() == 2 && table.elements() > 0 && is_floating(table.dtype) && is_list;
  return suits && !adds_halves ? std::optional(kind) : std::nullopt;
}

bool Batched::has_gaps(const Op& member) {
  return is<TakeListedRows>(member) || is<AddListedRows>(member) || is<Distinct>(member);
}

Arg Batched::factor_of(const Op& member) { return is<IndexAdd>(member) ? member.args.at(4) : Arg(1.0); }

Op Batched::of(std::span<const Op> members) {
  Op batch{.name = kName, .origin = members[0].origin, .module = members[0].module, .backward = members[0].backward};
  Ints modules;
  Ints origins;
  for (const Op& member : members) {
    std::ranges::copy(member.args, std::back_inserter(batch.args));
    std::ranges::copy(member.inputs, std::back_inserter(batch.inputs));
    std::ranges::copy(member.outputs, std::back_inserter(batch.outputs));
    modules.push_back(member.module);
    origins.push_back(member.origin);
  }
  batch.args.insert(batch.args.end(), {members[0].name.text(), modules, origins});
  return batch;
}

std::vector<Op> Batched::members() const {
  const OpName name(op.arg<std::string>(op.args.size() - kOwnArgs));
  const Ints& modules = op.arg<Ints>(op.args.size() - 2);
  const Ints& origins = op.arg<Ints>(op.args.size() - 1);
  std::vector<Op> found;
  auto share = [&](const auto& items, size_t own) {
    const auto each = static_cast<int64_t>((items.size() - own) / origins.size());
    return std::vector(items.begin() + each * std::ssize(found), items.begin() + each * (std::ssize(found) + 1));
  };
  for (size_t index = 0; index < origins.size(); ++index) {
    found.push_back({name, share(op.args, kOwnArgs), share(op.inputs, 0), share(op.outputs, 0), -1,
                     static_cast<int>(origins[index]), static_cast<int>(modules.at(index)), op.backward});
  }
  return found;
}

Batched::Kind Batched::kind() const { return kind_by_name({OpName(op.arg<std::string>(op.args.size() - kOwnArgs))}); }

void define_batched(Registry& op) { op(Batched::kName).traits({kPositional}).scratch(batch_scratch); }

}  // namespace meshwright::ops
