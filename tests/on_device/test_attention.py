"""In the types and sizes for which a GPU has fused kernels."""

import pytest
import torch
import torch.nn.functional as F
from comparing import Maker, on_host
from torch import func
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend

TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}


def results_of(attend, operands):
    result = attend(*operands)
    weights = Maker(result.device, 1).data(*result.shape, dtype=torch.bfloat16).to(result.dtype)
    return [tensor.double() for tensor in on_host([result, *torch.autograd.grad(result, operands, weights)])]


def assert_near(got, expected, dtype):
    for ours, theirs in zip(got, expected, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=TOLERANCES[dtype] * theirs.abs().max().item())


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(
    ("rows", "keys", "groups", "width", "masking"),
    [
        (40, 40, 4, 32, "causal"),
        (40, 40, 2, 64, None),
        (7, 21, 4, 16, "mask"),
        (9, 33, 1, 8, "causal"),
        (1, 5, 4, 6, None),
        (110, 101, 2, 8, "causal"),
        (101, 115, 1, 48, "causal"),
        (197, 197, 4, 80, "mask"),
    ],
)
def test_masks_groups_and_odd_sizes(dtype, rows, keys, groups, width, masking):
    def run(device, held_as):
        make = Maker(device)
        shapes = (3, rows, 4, width), (3, keys, groups, width), (3, keys, groups, width)
        operands = [make.data(*shape, dtype=dtype).to(held_as).transpose(1, 2).requires_grad_() for shape in shapes]
        mask = make.flags(3, 1, 1, keys) | (torch.arange(keys).to(device) == 0) if masking == "mask" else None
        settings = dict(attn_mask=mask, is_causal=masking == "causal", enable_gqa=True)
        return results_of(lambda *parts: F.scaled_dot_product_attention(*parts, **settings), operands)

    assert_near(run("mesh", dtype), run("cpu", torch.float64), dtype)


@pytest.mark.parametrize(("spread", "causal"), [(1, False), (4, True)])
def test_in_bfloat16_it_errs_no_more_than_pytorch(spread, causal):
    def run(device, dtype):
        make = Maker(device)
        operands = [make.data(2, 4, 131, 64, low=-spread, high=spread, dtype=torch.bfloat16) for _ in range(3)]
        operands = [part.to(dtype).requires_grad_() for part in operands]
        return results_of(lambda *parts: F.scaled_dot_product_attention(*parts, is_causal=causal), operands)

    results = run("mesh", torch.bfloat16), run("cpu", torch.bfloat16), run("cpu", torch.float64)
    errors = [
        ((ours - exact).norm() / (eager - exact).norm()).item() for ours, eager, exact in zip(*results, strict=True)
    ]
    assert max(errors) <= 1.05


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_both_passes_drop_the_same_weights(dtype):
    make = Maker("mesh")
    query, key = (make.data(3, 6, 32, 32, low=-1, high=1, dtype=dtype) for _ in range(2))
    operands = [
        part.requires_grad_() for part in (query, key, torch.eye(32, dtype=dtype).repeat(3, 6, 1, 1).to("mesh"))
    ]
    got = results_of(lambda *parts: F.scaled_dot_product_attention(*parts, dropout_p=0.25), operands)
    kept = got[0] > 0

    def written_out(query, key, value):
        return ((query @ key.mT / 32**0.5).softmax(-1) * kept / 0.75) @ value

    assert kept.double().mean().item() == pytest.approx(0.75, abs=0.02)
    assert len(kept.flatten(0, 1).unique(dim=0)) == 3 * 6
    assert_near(got, results_of(written_out, [part.double().requires_grad_() for part in on_host(operands)]), dtype)


def test_the_outputs_gradient_may_lie_in_another_way_in_each_call():
    def gradients(device, dtype):
        t = Maker(device)
        operands = [t.data(2, 4, 16, 16, dtype=torch.bfloat16).to(dtype).requires_grad_() for _ in range(3)]
        slopes = t.data(2, 16, 4, 16, dtype=torch.bfloat16).to(dtype)
        layouts = slopes.transpose(1, 2), slopes.view(2, 4, 16, 16)
        found = [torch.autograd.grad(F.scaled_dot_product_attention(*operands), operands, each) for each in layouts]
        return [tensor.double() for tensor in on_host([*found[0], *found[1]])]

    assert_near(gradients("mesh", torch.bfloat16), gradients("cpu", torch.float64), torch.bfloat16)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_torch_func_and_forward_mode_pass_through_it():
    def run(device):
        make = Maker(device)
        query, key, mask = make.data(3, 2, 4, 5), make.data(1, 2, 6, 5), make.flags(4, 6) | True

        def attend(rows):
            with torch.nn.attention.sdpa_kernel(
                SDPBackend.MATH if device == "cpu" else [SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]
            ):
                return F.scaled_dot_product_attention(rows[None], key, key, mask).sin()

        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(attend(forward_ad.make_dual(query[0], query[1]))).tangent
        each = func.vmap(func.grad(lambda rows: attend(rows).sum()))(query)
        return on_host([each, func.jacrev(attend)(query[0]), func.jvp(attend, (query[0],), (query[1],))[1], tangent])

    torch.testing.assert_close(run("mesh"), run("cpu"))
