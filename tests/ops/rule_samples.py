"""A sample for every sharding rule. test_rules.py runs this against the rule checker.

Gradients are taken too, which covers the rules of backward ops. The sizes divide badly on purpose.
"""

import sys
from functools import partial

import meshwright as mw
import torch
import torch.nn.functional as F
from comparing import assert_same_as_eager
from torch.nn.attention import varlen

UNARY = """abs acos angle asin asinh atan atanh ceil cos cosh digamma erf erfc erfinv exp exp2 expm1 floor frac isinf
isnan isneginf isposinf lgamma log log10 log1p log2 logit nan_to_num neg reciprocal round rsqrt sgn sigmoid sign signbit
sin sinh sqrt tan tanh trunc deg2rad rad2deg i0 sinc"""
SPECIAL = """airy_ai bessel_j0 bessel_j1 bessel_y0 bessel_y1 entr erfcx i0e i1 i1e log_ndtr modified_bessel_i0
modified_bessel_i1 modified_bessel_k0 modified_bessel_k1 ndtri scaled_modified_bessel_k0 scaled_modified_bessel_k1
spherical_bessel_j0"""
SPECIAL_BINARY = """chebyshev_polynomial_t chebyshev_polynomial_u chebyshev_polynomial_v chebyshev_polynomial_w gammainc
gammaincc hermite_polynomial_h hermite_polynomial_he laguerre_polynomial_l legendre_polynomial_p xlog1py zeta
shifted_chebyshev_polynomial_t shifted_chebyshev_polynomial_u shifted_chebyshev_polynomial_v
shifted_chebyshev_polynomial_w"""
INTEGRAL = "bitwise_left_shift bitwise_right_shift gcd lcm __lshift__ __rshift__"
ACTIVATIONS = """celu elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish relu silu softplus
softshrink"""
BINARY = """add atan2 clamp_max clamp_min copysign div eq fmax fmin fmod ge gt hypot le logaddexp lt maximum minimum mul
ne pow remainder rsub sub xlogy logaddexp2"""
LOGICAL = "bitwise_and bitwise_or bitwise_xor logical_and logical_or logical_xor"
LOSSES = "mse_loss smooth_l1_loss huber_loss soft_margin_loss binary_cross_entropy binary_cross_entropy_with_logits"
REDUCTIONS = ("none", "sum", "mean")
UPSAMPLING = {"nearest": (1, 2, 3), "linear": (1,), "bilinear": (2,), "bicubic": (2,), "trilinear": (3,)}
UPSAMPLING["nearest-exact"] = (1, 2, 3)


def ops(module, names):
    return [getattr(module, name) for name in names.split()]


def fraction(t, *shape, **options):
    return t(*shape, low=0.1, high=0.9, **options)


def listed_rows(t):
    return torch.sparse_coo_tensor(t.ints(7, 1, 6), t.data(6, 5), (7, 5), check_invariants=False)


def with_out_dtype(multiply, a, b):
    return multiply(a, b) if a.is_cpu else multiply(a, b, out_dtype=a.dtype)


def written(t):
    x = t(4, 6, 5).clone()
    x[:, 2:4] = t(2, 5)
    x[1::2, :, 0] *= 3
    return x


def indexed_write(t, accumulate):
    rows = t.ints(5, 7) if accumulate else torch.tensor([4, 0, 2], device=t.device)
    return t(3, 5, 4).transpose(0, 1).index_put((rows,), t(len(rows), 1, 4), accumulate)


def attention(t, heads=6, groups=2, width=4, mask=None, **options):
    query, key, value = t(3, heads, 5, 4), t(3, groups, 7, 4), t(3, groups, 7, width)
    return F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True, **options)


def packed_attention(t):
    """The CPU has no such op, so it gets the mask."""
    query, key, value = t(9, 6, 4), t(9, 2, 4), t(9, 2, 4)
    if query.is_cpu:
        mask = torch.block_diag(torch.ones(2, 2), torch.ones(7, 7)).tril().bool()
        heads = (each.transpose(0, 1)[None] for each in (query, key, value))
        return F.scaled_dot_product_attention(*heads, mask, enable_gqa=True)[0].transpose(0, 1).contiguous()
    offsets = torch.tensor([0, 2, 9], device=t.device)
    return varlen.varlen_attn(query, key, value, offsets, offsets, 7, 7, window_size=(-1, 0), enable_gqa=True)


def convolution(t, groups, dtype, transposed=False):
    x, bias = t(3, 6, 7, 5, dtype=dtype), t(12, dtype=dtype)
    if transposed:
        return F.conv_transpose2d(x, t(6, 12 // groups, 3, 2, dtype=dtype), bias, stride=2, groups=groups)
    weight = t(12, 6 // groups, 3, 2, dtype=dtype)
    return F.conv2d(x, weight, bias, stride=(2, 1), padding=1, dilation=(1, 2), groups=groups)


def definite(t):
    root = t(5, 3, 3)
    return root @ root.mT + torch.eye(3, device=t.device)


def windows_written(t):
    x = t.data(3, 2, 12).clone()
    x.as_strided((3, 2, 2, 3), (24, 12, 3, 2), 1).copy_(t.data(3, 2, 2, 3))
    return x


def ctc(t, flat):
    lengths = [2, 0, 3, 1, 3]
    targets = t.ints(3, sum(lengths)) if flat else t.ints(3, 5, 4)
    return F.ctc_loss(t(7, 5, 4).log_softmax(2), targets + 1, [7, 5, 7, 2, 6], lengths, reduction="none")


def grouped(t, left, right):
    ends = torch.tensor([4, 4, 12], dtype=torch.int32, device=t.device)
    return torch._grouped_mm(t(*left, dtype=torch.float32), t(*right, dtype=torch.float32), ends)


def linear_algebra_samples():
    linalg = torch.linalg
    for op in ops(linalg, "det slogdet inv cholesky eigvalsh svdvals matrix_exp lu qr"):
        yield lambda t, op=op: op(definite(t))
    for op in (
        linalg.solve,
        partial(linalg.solve_triangular, upper=True),
        torch.cholesky_solve,
        torch.triangular_solve,
    ):
        yield lambda t, op=op: op(definite(t), definite(t))
    yield lambda t: (linalg.solve(definite(t), t(5, 3)), linalg.solve(definite(t), t(2, 1, 3, 2)))
    yield lambda t: (linalg.lu_solve(*linalg.lu_factor(definite(t)), t(3, 2)), definite(t).cholesky_inverse())
    yield lambda t: (linalg.householder_product(t.data(5, 4, 3), t.data(5, 2)), linalg.cross(t(5, 3), t(5, 3)))
    yield lambda t: (t(4).addmv(t(4, 5), t(5)), t(4, 5).addr(t(4), t(5)), t(5).vdot(t(5)))
    yield lambda t: (t(2).addbmm(t(3, 4, 5), t(3, 5, 2)), F.bilinear(t(5, 3), t(5, 4), t(2, 3, 4)))
    yield lambda t: (torch.cdist(t(2, 5, 3), t(4, 3), 3), torch.cdist(t(2, 26, 3), t(2, 4, 3)))


def exact_samples():
    yield from linear_algebra_samples()
    yield lambda t: [op(fraction(t, 5, 4, grad=False)) for op in ops(torch.special, SPECIAL)]
    yield lambda t: [op(t.data(5, 4, low=1.1), t.data(4, low=1)) for op in ops(torch.special, SPECIAL_BINARY)]
    yield lambda t: [op(t.ints(9, 5, 4), t.ints(5, 4)) for op in ops(torch.Tensor, INTEGRAL)]
    yield lambda t: (*t(5, 4).frexp(), t(5, 4).ldexp(t.ints(3, 4)), t(5, low=1).mvlgamma(2), t(5, low=1).polygamma(1))
    yield lambda t: (t.data(5, 4).heaviside(t.data(4)), t.data(5, 4).nextafter(t.data(4)))
    yield lambda t: (torch.view_as_real(torch.view_as_complex(t(5, 4, 2)).conj_physical()) * 2, windows_written(t))
    yield lambda t: (t(3, 2, 9).unfold(2, 4, 2) * 2, t(3, 9, 4)[:, 1:].unfold(1, 3, 1) * 2)
    yield lambda t: (torch.fft.irfft(torch.fft.rfft(t(5, 6))), torch.fft.fft2(t(5, 4, 3)).abs())
    yield lambda t: (*t(5, 4).cummax(1), *t(5, 4).cummin(0), t(5, 4).logcumsumexp(1), *t.data(5, 4).aminmax(dim=1))
    yield lambda t: (*t(5, 4).median(1), *t(5, 4).nanmedian(0), *t(5, 4).mode(1), *t(5, 4).kthvalue(2))
    yield lambda t: (t(4, 4).trace(), F.pairwise_distance(t(5, 4), t(4)))
    yield lambda t: (t(5, 4).nansum(1), t.flags(5, 4).count_nonzero(0), t(5, 4, 3).renorm(2, 1, 3))
    yield lambda t: (t.data(5, 4).histc(3, -1, 2), t.ints(4, 9).bincount(), t.ints(4, 9).bincount(t.data(9), 7))
    yield lambda t: (t(5, 4).scatter_add(0, t.ints(5, 7, 4), t(7, 4)), t(5, 4).take(t.ints(20, 3, 2)))
    yield lambda t: t(5, 4).scatter_reduce(0, t.ints(5, 7, 4), t(7, 4), "amax")
    yield lambda t: (t(5, 4).index_copy(0, t.ints(5, 1), t(1, 4)), t(5, 4).index_fill(1, t.ints(4, 2), 3))
    yield lambda t: t(5, 4).index_reduce(0, t.ints(5, 7), t(7, 4), "mean")
    yield lambda t: [t(5, 4).masked_scatter(t.flags(*shape), t(22)) for shape in ((5, 1), (4,))]
    yield lambda t: [torch.searchsorted(t.data(*shape).sort()[0], t.data(5, 4)) for shape in ((6,), (5, 6))]
    yield lambda t: (torch.bucketize(t.data(5, 4), t.data(6).sort()[0]), torch.isin(t.ints(9, 5, 4), 2))
    yield lambda t: torch.isin(t.ints(9, 5, 4), t.ints(9, 2, 2))
    yield lambda t: F.embedding_bag(t.ints(7, 5, 3), t(7, 4), padding_idx=2)
    yield lambda t: t.data(7, 5).sparse_mask(listed_rows(t).coalesce()).to_dense()
    yield lambda t: (ctc(t, True), ctc(t, False), F.channel_shuffle(t(5, 6, 2), 2))
    yield lambda t: (torch._weight_norm(t(5, 4, 3), t(5, 1, 1), 0), torch._weight_norm(t(5, 4, 3), t(1, 1, 3), 2))
    yield lambda t: [F.fold(F.unfold(t(*shape, 4, 5), 2), (4, 5), 2) for shape in ((2, 3), (3,))]
    yield lambda t: F.grid_sample(t(2, 3, 4, 4), F.affine_grid(t(2, 2, 3), (2, 3, 5, 2), False), align_corners=False)
    yield lambda t: F.grid_sample(t(2, 3, 4, 4, 4), t(2, 2, 3, 2, 3), align_corners=True)
    yield lambda t: F.max_unpool2d(*F.max_pool2d(t(2, 5, 4, 4), 2, return_indices=True), 2)
    yield lambda t: F.max_unpool3d(*F.max_pool3d(t(2, 5, 4, 4, 2), 2, return_indices=True), 2)
    yield lambda t: [F.interpolate(t(2, 5, 5, 4), 3, mode=mode, antialias=True) for mode in ("bilinear", "bicubic")]
    yield lambda t: [F.pad(t(2, 5, 3, 2, 2), (1,) * 6, mode) for mode in ("reflect", "replicate")]
    for op in ops(torch, UNARY):
        yield lambda t, op=op: op(fraction(t, 5, 4))
    for op in ops(F, ACTIVATIONS):
        yield lambda t, op=op: op(t(5, 4))
    for op in ops(torch, BINARY):
        yield lambda t, op=op: op(fraction(t, 5, 1, 4), fraction(t, 2, 1))
    for op in ops(torch, LOGICAL):
        yield lambda t, op=op: op(t.flags(5, 4), t.flags(4))
    yield lambda t: (t(5, 4, low=1.1).acosh(), ~t.flags(5, 4), t.flags(5, 4).logical_not(), t.ints(9, 5, 4) // 2)
    yield lambda t: (t(5, 4) + 3, 3 - t(5, 4), t(5, 4) * 3, t(5, 4) / 3, 3 / t(5, 4), t.ints(9, 5) + t(5))
    yield lambda t: (t(5, 4).clone().add_(t(4), alpha=2).mul_(t(5, 1)), t(5).div(t(5), rounding_mode="floor"))
    yield lambda t: (t(5, 4).addcdiv(t(4), t(5, 1)), t(5, 4).addcmul(t(4), t(5, 1)), t(5, 4).lerp(t(4), 0.3))
    yield lambda t: (t(5, 4).clamp(-1, 1), t(5, 4).masked_fill(t.flags(4), 2), t(5, 4).where(t.flags(5, 1), t(4)))
    yield lambda t: (F.threshold(t(5, 4), 0.1, 3), F.prelu(t(5, 4, 2), t(4)), F.glu(t(5, 6)))
    yield lambda t: (torch.complex(t.data(5, 4), t.data(4)), torch.polar(t.data(5, 4), t.data(4)))

    yield lambda t: (t(6, 10).reshape(4, 3, 5), t(2, 3, 4).reshape(3, 2, 4), t(4, 6).t().reshape(2, 12))
    yield lambda t: (t(3, 4, 5).permute(2, 0, 1) * 2, t(4, 1).expand(3, 4, 5) * 2, t(5, 12)[1:, 4:8] * 2)
    yield lambda t: (t.ints(9, 5, 4).double(), torch.full((5, 4), 2.0, device=t.device), written(t))
    yield lambda t: (torch.cat([t(5, 4), t(5, 8)], 1), torch.cat([t(2, 3), t(3, 3)]), torch.stack([t(5), t(5)]))
    yield lambda t: (t(5, 4).flip(1), t(5, 4).roll(1, 0), t(5, 4).roll(3), t(3, 5, 4).tril(), t(3, 5, 4).triu(1))
    yield lambda t: (torch.arange(5, device=t.device), torch.linspace(0, 1, 5, device=t.device))
    yield lambda t: [torch.cat([t.data(0), *(t(5, 4) for _ in range(parts))], -1) for parts in (1, 2)]
    yield lambda t: (mw.pin(t(5, 4), mw.Split(-1)), mw.pin(t(5, 4).t(), mw.Broadcast()))
    yield lambda t: torch.eye(3, device=t.device)

    yield lambda t: (t(5) @ t(5), t(4, 5) @ t(5), t(4, 5) @ t(5, 2), t(3, 4, 5) @ t(3, 5, 2), t(1, 2) @ t(2, 1))
    yield lambda t: (t(7).addmm(t(4, 5), t(5, 7)), t(4, 1).addmm(t(4, 2), t(2, 7), beta=2, alpha=3))
    yield lambda t: t(3, 1, 7).baddbmm(t(3, 4, 5), t(3, 5, 7))
    yield lambda t: with_out_dtype(torch.mm, t.data(4, 5), t.data(5, 7))
    yield lambda t: with_out_dtype(torch.bmm, t.data(3, 4, 5), t.data(3, 5, 7))

    for op in ops(torch, "sum mean amax amin logsumexp var std"):
        yield lambda t, op=op: (op(t(5, 2, 4), (0, -1)), op(t(5, 2, 4), 1, keepdim=True))
    for op in (torch.max, torch.min):
        yield lambda t, op=op: (op(t(5, 2)), op(t.ints(9, 2, 5)), *op(t(5, 4), 1))
    for op in (torch.any, torch.all):
        yield lambda t, op=op: (op(t.flags(2, 2)), op(t.flags(5, 2), 1), op(t.flags(2, 5, 2), (0, 2)))
    yield lambda t: (t(5, 4).sum(), t.flags(5, 4).sum(0), t(5, 4).argmax(1), t(5, 4).argmin(0), t.data(5, 4).prod(1))
    for order in (1, 2, 3, float("inf")):
        yield lambda t, order=order: torch.linalg.vector_norm(t(5, 4, 3), order, (0, 2))

    yield lambda t: (t(5, 4, 3).softmax(1), t(5, 4).log_softmax(-1), torch._safe_softmax(t(5, 4), 0))
    yield lambda t: t(5, 4).log_softmax(0)
    yield lambda t: (t(5, 4).cumsum(1), t.data(5, 4).cumprod(0), *t(5, 4).topk(2))
    yield lambda t: (*t(5, 4).sort(1), *t(5, 4).sort(dim=0, stable=True))
    yield lambda t: (t(5, 4).gather(1, t.ints(4, 5, 6)), t(5, 4).gather(1, t.ints(4, 3, 2)))
    yield lambda t: (t(5, 4).scatter(1, t.ints(4, 5, 1), t(5, 1)), t(5, 4).scatter(1, t.ints(4, 5, 2), 1.0))
    yield lambda t: (t(5, 4, 3)[:, t.ints(4, 7, 2)], t(5, 4, 3)[t.ints(5, 7, 1), :, t.ints(3, 2)])
    yield lambda t: (indexed_write(t, False), indexed_write(t, True), t(5, 4, 3).index_select(1, t.ints(4, 7)))
    yield lambda t: F.embedding(t.ints(7, 5, 4), t(7, 6), padding_idx=2)
    yield lambda t: F.embedding(t.ints(7, 5, 4), t(7, 6), scale_grad_by_freq=True)

    yield lambda t: (F.layer_norm(t(5, 4, 3), (3,), t(3), t(3)), F.layer_norm(t(5, 4, 3), (4, 3)))
    yield lambda t: (F.group_norm(t(5, 6, 4), 3, t(6), t(6)), F.group_norm(t(5, 6, 2, 2), 2))
    yield lambda t: F.batch_norm(t(5, 4, 3), None, None, t(4), t(4), training=True)
    for how in REDUCTIONS:
        for op in ops(F, LOSSES):
            loss = partial(op, reduction=how)
            yield lambda t, loss=loss: loss(fraction(t, 5, 4), fraction(t, 5, 4, grad=False))
        nll = partial(F.nll_loss, ignore_index=1, reduction=how)
        yield lambda t, nll=nll: (nll(t(7, 4), t.ints(4, 7), fraction(t, 4, grad=False)), nll(t(4), t.ints(1)))
        yield lambda t, nll=nll: nll(t(3, 4, 5, 2), t.ints(4, 3, 5, 2))

    yield packed_attention
    yield lambda t: (attention(t), attention(t, is_causal=True), attention(t, width=3, scale=0.3))
    yield lambda t: (attention(t, mask=t.data(3, 1, 5, 7)), attention(t, groups=6, mask=t.flags(6, 1, 7)))
    for groups in (1, 2, 6):
        yield partial(convolution, groups=groups, dtype=torch.float64)
        yield partial(convolution, groups=groups, dtype=torch.float64, transposed=True)
    for dims in (2, 3):
        for op in ops(F, f"max_pool{dims}d avg_pool{dims}d adaptive_avg_pool{dims}d adaptive_max_pool{dims}d"):
            yield lambda t, op=op, dims=dims: op(t(2, 5, *[5] * dims), 2)
    for mode, all_dims in UPSAMPLING.items():
        for dims in all_dims:
            yield lambda t, mode=mode, dims=dims: F.interpolate(t(2, 5, *[3] * dims), scale_factor=2, mode=mode)
    for mode in ("reflect", "replicate"):
        yield lambda t, mode=mode: (F.pad(t(2, 5, 4), (1, 2), mode), F.pad(t(2, 5, 4, 3), (1, 2, 0, 1), mode))


def tuned_samples():
    """Single precision, and large enough for oneDNN."""
    single = torch.float32
    for groups in (1, 2, 6):
        yield partial(convolution, groups=groups, dtype=single)
    for left, right in (((12, 8), (3, 8, 4)), ((3, 4, 8), (8, 12)), ((4, 12), (12, 8))):
        yield partial(grouped, left=left, right=right)
    yield lambda t: F.conv1d(t(3, 16, 9, dtype=single), t(17, 16, 3, dtype=single))
    yield lambda t: F.linear(t(130, 70, dtype=single), t(256, 70, dtype=single), t(256, dtype=single))
    yield lambda t: t(5, 40, 50, dtype=single) @ t(5, 60, 50, dtype=single).mT


def draw():
    """These differ from the CPU's draws, so only the checker compares them: between signatures."""
    for dtype in (torch.float32, torch.float64):
        x = torch.ones(3, 4, 5, 7, device="mesh", dtype=dtype, requires_grad=True)
        query = F.dropout(x * torch.randn_like(x) + torch.rand_like(x))
        F.scaled_dot_product_attention(
            query, query[:, :2], query[:, 2:], dropout_p=0.4, enable_gqa=True
        ).sum().backward()
        torch.accelerator.synchronize()


def main():
    for samples, tolerance in ((exact_samples(), 1e-10), (tuned_samples(), 1e-4)):
        for sample in samples:
            try:
                assert_same_as_eager(sample, tolerance)
            except Exception:
                code = getattr(sample, "func", sample).__code__
                print(f"in the sample at line {code.co_firstlineno}: {sample}", file=sys.stderr)
                raise
    draw()


if __name__ == "__main__":
    main()
