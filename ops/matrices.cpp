// Matmuls, distances, and linear algebra on batches of matrices.
#include "ops/matrices.h"

#include <algorithm>

#include "ops/decomposer.h"
#include "ops/registry.h"

namespace meshwright::ops {
namespace {

ShardingRule matmul(const char* spec) {
  return [spec](B& b) {
    b.einsum(spec);
    int64_t flops = 2;
    for (const Factor& factor : b.rule().factors) flops *= factor.extent;
    b.flops(flops);
    if (b.op().inputs.size() == 3) b.addend(0);
  };
}

// Each term of the product falls to one group only.
ShardingRule grouped_matmul(const char* spec) {
  return [spec](B& b) { b.einsum(spec).flops(2 * product(b.input(0)) * b.input(1).back()); };
}

// Its operands share one row of loops. Arguments 3 to 6 list the loops that each lacks.
void trilinear(B& b) {
  const size_t loops = b.input(0).size() + b.op().arg<Ints>(3).size();
  std::string spec;
  for (const int arg : {3, 4, 5, 6}) {
    const Ints lacking = dims_of(b.op().args[arg], loops);
    for (size_t loop = 0; loop < loops; ++loop) {
      if (std::ranges::count(lacking, static_cast<int64_t>(loop)) == 0) spec += static_cast<char>('a' + loop);
    }
    if (arg < 6) spec += arg < 5 ? "," : "->";
  }
  b.einsum(spec);
}

// `spec` is written with M for a batch of matrices and V for one of vectors. Nothing is summed over the batch, so it
// stays whole where a result lacks it, as the factors of a matrix that is broadcast do.
ShardingRule batched(const char* spec) {
  return [spec](B& b) {
    b.einsum(spell(spec, {{'M', "*__"}, {'V', "*_"}}));
    Rule& rule = b.rule();
    for (const OperandFactors& dims : rule.outputs) {
      for (int factor = 0; factor < std::ssize(rule.factors); ++factor) {
        if (std::ranges::count(dims, DimFactors{factor}) == 0) rule.factors[factor].splittable = false;
      }
    }
  };
}

// The right side is a batch of vectors if it has the matrices' shape but for their last dimension.
void solve(B& b) {
  const Shape vectors(b.input(0).begin(), b.input(0).end() - 1);
  if (b.input(1).size() < vectors.size() || (b.input(1).size() == vectors.size() && b.input(1) != vectors)) {
    return b.decline();  // A piece of the matrices could have just that shape.
  }
  batched(b.input(1) == vectors ? "M,V->V,M,V,*" : "M,M->M,M,V,*")(b);
}

// The matmuls of a mixture of experts. Its offsets are where each group ends along a 2-D operand.
Replacement by_rows_groups(Decomposer& d, const Op& op) {
  const TensorType type = d.type(op.outputs[0]);
  const ValueId a = op.inputs[0];
  const ValueId b = op.inputs[1];
  if (op.inputs[2] == kNoValue) return {{d.emit("aten::bmm", {TensorArg{}, TensorArg{}}, {a, b}, type)}};
  auto emit = [&](const char* name, ValueId left, ValueId right, int64_t rows, const Shape& shape) {
    const ValueId ends = d.cast(op.inputs[2], DType::kInt64);
    const ValueId groups = d.emit("aten::searchsorted.Tensor", {TensorArg{}, TensorArg{}, false, true, {}, TensorArg{}},
                                  {ends, d.count_to(rows), kNoValue}, {DType::kInt64, {rows}});
    return d.emit(name, std::vector<Arg>(4, TensorArg{}), {left, right, groups, d.count_to(d.type(ends).elements())},
                  {type.dtype, shape});
  };
  if (type.rank() == 3) return {{emit(MatmulPerGroup::kName, a, b, d.type(b).shape[0], type.shape)}};
  if (d.type(a).rank() == 2) return {{emit(GroupedMatmul::kName, a, b, type.shape[0], type.shape)}};
  const ValueId rows = d.permute(b, {1, 0});
  const Shape transposed = {type.shape[1], type.shape[0]};
  return {{d.permute(emit(GroupedMatmul::kName, rows, d.permute(a, {0, 2, 1}), transposed[0], transposed), {1, 0})}};
}

// A kernel gathers each group's rows, at worst all at once.
int64_t grouped_scratch(const Plan& plan, const Op& op) {
  constexpr int64_t kIndexCopies = 8;
  int64_t bytes = kIndexCopies * largest_bytes(plan, op.inputs[Grouped::kGroups]);
  for (const BufferId id : Grouped{{op}}.row_operands()) bytes += largest_bytes(plan, id);
  return bytes;
}

}  // namespace

std::optional<int> Grouped::row_dim(size_t input) const {
  if (input == kHeld || (input == 1 && !sums_rows())) return std::nullopt;
  return input == 0 && sums_rows() ? 1 : 0;
}

std::vector<ValueId> Grouped::row_operands() const {
  return {op.inputs[0], op.inputs[kGroups], sums_rows() ? op.inputs[1] : op.outputs.at(0)};
}

void define_matrices(Registry& op) {
  for (const auto& [name, spec] : {std::pair("dot vdot", "k,k->"),
                                   {"mv", "mk,k->m"},
                                   {"mm mm.dtype", "mk,kn->mn"},
                                   {"bmm bmm.dtype", "bmk,bkn->bmn"},
                                   {"addmv", "m,mk,k->m"},
                                   {"addr", "mn,m,n->mn"},
                                   {"addmm", "mn,mk,kn->mn"},
                                   {"baddbmm", "bmn,bmk,bkn->bmn"},
                                   {"addbmm", "mn,bmk,bkn->mn"}}) {
    op(name).rule(matmul(spec)).work(Work::kMatmul);
  }
  op("mm addmm bmm baddbmm").traits({kAnyStrides, kWorthMerging});
  op("addmm").traits({kConstantNumbers});
  op("_grouped_mm").decomposition(of_reals(by_rows_groups));
  op(GroupedMatmul::kName).rule(grouped_matmul("mk,gkn,m,g->mn"));
  op(MatmulPerGroup::kName).rule(grouped_matmul("mk,kn,k,g->gmn"));
  for (const char* name : {GroupedMatmul::kName, MatmulPerGroup::kName})
    op(name).work(Work::kMatmul).scratch(grouped_scratch).traits({kAnyStrides});
  op("_trilinear").rule(trilinear);
  op("_euclidean_dist _cdist_forward").rule(einsum("*m_,*n_->*mn"));
  op("_cdist_backward").rule(einsum("*mn,*m_,*n_,*mn->*m_"));
  op("linalg_cross").rule(except(2));

  op("_linalg_det").rule(batched("M->*,M,V"));
  op("_linalg_eigh").rule(batched("M->V,M"));
  op("_linalg_slogdet").rule(batched("M->*,*,M,V"));
  op("_linalg_solve_ex").rule(solve);
  op("_linalg_svd").rule(batched("M->M,V,M"));
  op("cholesky_inverse linalg_matrix_exp").rule(batched("M->M"));
  op("cholesky_solve linalg_solve_triangular").rule(batched("M,M->M"));
  op("linalg_cholesky_ex linalg_inv_ex").rule(batched("M->M,*"));
  op("linalg_householder_product").rule(batched("M,V->M"));
  op("linalg_lu").rule(batched("M->M,M,M"));
  op("linalg_lu_factor_ex").rule(batched("M->M,V,*"));
  op("linalg_lu_solve").rule(batched("M,V,M->M"));
  op("linalg_qr").rule(batched("M->M,M"));
  op("lu_unpack").rule(batched("M,V->M,M,M"));
  op("triangular_solve").rule(batched("M,M->M,M"));
  op("_linalg_eigh _linalg_eigvals _linalg_svd linalg_eig linalg_eigvals cholesky cholesky_inverse linalg_polar "
     "linalg_matrix_sqrth")
      .traits({kRefusesMatrices});
  op("lu_solve linalg_lu_solve lu_unpack linalg_ldl_solve").traits({kFaultsOnZeros});
}

}  // namespace meshwright::ops
