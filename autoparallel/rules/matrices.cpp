// Matmuls, attention, distances, and linear algebra on batches of matrices.
#include <algorithm>

#include "autoparallel/rules/registry.h"
#include "ir/ops.h"
#include "ir/ragged_ops.h"

namespace meshwright::rules {
namespace {

Define matmul(const char* spec) {
  return [spec](B& b) {
    b.einsum(spec);
    int64_t flops = 2;
    for (const Factor& factor : b.rule().factors) flops *= factor.extent;
    b.flops(flops);
    if (b.op().inputs.size() == 3) b.addend(0);
  };
}

// `spec` is written with q, k and l for operands shaped like the query, the key and the logsumexp.
Define attention(const char* spec, int64_t matmuls) {
  return [=](B& b) {
    const std::string rows = b.op().arg<bool>(4) ? "b(hr)_" : "b(hr)t";  // A causal mask needs every row's position.
    b.einsum(spell(spec, {{'q', rows + "_"}, {'k', "bh__"}, {'l', rows}}), {{'h', b.input(1)[1]}});
    b.flops(2 * matmuls * product(b.input(0)) * b.input(1)[2]);
  };
}

// Each term of the product falls to one group only.
Define grouped_matmul(const char* spec) {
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
Define batched(const char* spec) {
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

}  // namespace

void add_matrices(Registry& rules) {
  rules.insert({
      {ops::kAttention, attention("q,k,k,q->q,l", 2)},
      {ops::kAttentionBackward, attention("q,k,k,q,q,l,q->q,k,k", 5)},
      {"aten::dot", matmul("k,k->")},
      {"aten::mv", matmul("mk,k->m")},
      {"aten::mm", matmul("mk,kn->mn")},
      {"aten::bmm", matmul("bmk,bkn->bmn")},
      {"aten::addmm", matmul("mn,mk,kn->mn")},
      {"aten::baddbmm", matmul("bmn,bmk,bkn->bmn")},
      {"aten::vdot", matmul("k,k->")},
      {"aten::addmv", matmul("m,mk,k->m")},
      {"aten::addr", matmul("mn,m,n->mn")},
      {"aten::addbmm", matmul("mn,bmk,bkn->mn")},
      {ops::kGroupedMatmul, grouped_matmul("mk,gkn,m,g->mn")},
      {ops::kMatmulPerGroup, grouped_matmul("mk,kn,k,g->gmn")},
      {"aten::_trilinear", trilinear},
      {"aten::_euclidean_dist", einsum("*m_,*n_->*mn")},
      {"aten::_cdist_forward", einsum("*m_,*n_->*mn")},
      {"aten::_cdist_backward", einsum("*mn,*m_,*n_,*mn->*m_")},
      {"aten::linalg_cross", except(2)},

      {"aten::_linalg_det", batched("M->*,M,V")},
      {"aten::_linalg_eigh", batched("M->V,M")},
      {"aten::_linalg_slogdet", batched("M->*,*,M,V")},
      {"aten::_linalg_solve_ex", solve},
      {"aten::_linalg_svd", batched("M->M,V,M")},
      {"aten::cholesky_inverse", batched("M->M")},
      {"aten::cholesky_solve", batched("M,M->M")},
      {"aten::linalg_cholesky_ex", batched("M->M,*")},
      {"aten::linalg_householder_product", batched("M,V->M")},
      {"aten::linalg_inv_ex", batched("M->M,*")},
      {"aten::linalg_lu", batched("M->M,M,M")},
      {"aten::linalg_lu_factor_ex", batched("M->M,V,*")},
      {"aten::linalg_lu_solve", batched("M,V,M->M")},
      {"aten::linalg_matrix_exp", batched("M->M")},
      {"aten::linalg_qr", batched("M->M,M")},
      {"aten::linalg_solve_triangular", batched("M,M->M")},
      {"aten::lu_unpack", batched("M,V->M,M,M")},
      {"aten::triangular_solve", batched("M,M->M,M")},
  });
}

}  // namespace meshwright::rules
