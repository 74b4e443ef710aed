"""float8 and the wider unsigned types, which are mostly stored, moved and cast."""

import meshwright as mw
import pytest
import torch
import torch.nn.functional as F

TYPES = [torch.uint16, torch.uint32, torch.uint64, torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz]


@pytest.mark.parametrize("dtype", TYPES)
def test_they_are_cast_rearranged_looked_up_and_saved(dtype, tmp_path):
    def results_on(device):
        torch.manual_seed(0)
        weight = torch.nn.Parameter(torch.randint(9, (12, 5)).float().to(device))
        table = (torch.randint(5, (7, 12)).float().to(device) @ weight.detach()).clamp(max=200).to(dtype)
        rows = torch.tensor([6, 0, 3, 3]).to(device)
        written = torch.zeros(9, 5, dtype=dtype, device=device)
        written[1:8] = table
        uploaded = torch.arange(12).to(dtype).to(device)
        return [
            table,
            table.t().flatten()[3:],
            torch.cat([table, written]),
            F.embedding(rows, table),
            uploaded.float() * 2,
        ]

    got, expected = results_on("cuda"), results_on("cpu")
    mw.save(got, tmp_path)
    loaded = [torch.empty_like(each) for each in got]
    mw.load(loaded, tmp_path)
    for each in got, loaded:
        assert [(one.dtype, one.cpu().float().tolist()) for one in each] == [
            (one.dtype, one.float().tolist()) for one in expected
        ]


def test_token_ids_above_the_signed_range_keep_their_values():
    ids = torch.tensor([0, 40_000, 65_535]).to(torch.uint16).cuda()
    assert ids.long().tolist() == [0, 40_000, 65_535]
    assert (ids.float() + 1).sum().item() == 105_538


def test_scaled_mm_with_each_kind_of_scale():
    torch.manual_seed(0)
    left, right = torch.randn(16, 256).to(torch.float8_e4m3fn), torch.randn(32, 256).to(torch.float8_e4m3fn).t()
    bias, operands = torch.randn(32), (left.cuda(), right.cuda())
    for shapes in ((), ()), ((16, 1), (1, 32)), ((16, 2), (2, 1)):
        a, b = (torch.rand(shape) for shape in shapes)
        got = torch._scaled_mm(*operands, a.cuda(), b.cuda(), bias.cuda(), out_dtype=torch.float32)
        if shapes[0] == (16, 2):
            a, b = a.repeat_interleave(128, 1), b.repeat_interleave(128, 0)
        torch.testing.assert_close(got.cpu(), (left.float() * a) @ (right.float() * b) + bias, atol=1e-4, rtol=1e-5)

    scale, kind = torch.tensor(0.5), F.ScalingType.TensorWise
    got = F.scaled_mm(*operands, scale.cuda(), kind, scale.cuda(), kind, output_dtype=torch.bfloat16)
    torch.testing.assert_close(got.cpu(), torch._scaled_mm(left, right, scale, scale, out_dtype=torch.bfloat16))
    with pytest.raises(RuntimeError, match=r"scale_a of \(5, 1\) is no scaling"):
        torch._scaled_mm(*operands, torch.ones(5, 1).cuda(), scale.cuda())
