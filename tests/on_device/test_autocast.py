import copy
import itertools
import re
from functools import partial

import meshwright as mw
import pytest
import torch
import torch.nn.functional as F
from torch import nn


@pytest.mark.parametrize("low", [torch.bfloat16, torch.float16])
def test_each_list_casts_as_cudas_does(low):
    x = torch.ones(2, 2, 4, 4, device="mesh")
    with torch.autocast("mesh", low):
        half = x @ x
        lowered = half, F.linear(x, x[0, 0]), F.conv2d(x, x), F.scaled_dot_product_attention(x, half, x)
        untouched = half.relu(), half + half, half.sum(dtype=low)
        widened = half.exp(), F.layer_norm(half, (4,)), half.softmax(-1), torch.ops.aten.norm.Scalar(half, 2)
        promoted = half.addcmul(x, half)
        assert (x.double() @ x.double()).dtype == torch.float64
    assert {tensor.dtype for tensor in (*lowered, *untouched)} == {low}
    assert {tensor.dtype for tensor in (*widened, promoted, x @ x)} == {torch.float32}


def test_a_gradient_scaler_skips_the_steps_that_overflow():
    torch.manual_seed(0)
    original, x = nn.Linear(4, 4), torch.full((6, 4), 2.0)
    outcomes = []
    for device in ("mesh", "cpu"):
        model = copy.deepcopy(original).to(device)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        scaler = torch.amp.GradScaler(device, init_scale=2.0**15, growth_interval=2)
        scales = []
        for _ in range(6):
            optimizer.zero_grad()
            with torch.autocast(device, torch.float16):
                # One row overflows by itself. Whether a sum of rows does depends on where it is widened.
                loss = model(x.to(device))[0].float().sum()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        outcomes.append((scales, model.weight.detach().cpu()))
    assert {later / earlier for earlier, later in itertools.pairwise(scales)} == {0.5, 1, 2}
    torch.testing.assert_close(*outcomes)


def test_ops_that_only_a_gpu_has_in_16_bits_run():
    def run(x):
        return F.interpolate(F.avg_pool3d(x, 2)[0], 2, mode="bilinear", antialias=True)

    x = torch.arange(128.0).view(1, 2, 4, 4, 4).repeat(1, 1, 1, 2, 2)
    torch.testing.assert_close(run(x.to("mesh", torch.bfloat16)).cpu(), run(x).bfloat16())


def splits_every_weight_gradient():
    """Whether each op of the last plan that makes one leaves terms, for ranks or micro-batches to add up."""
    results = re.findall(r"backward (?:mm|convolution_weight_grad) .*-> (.*)", mw.last_plan().details)
    assert results
    return all("P(sum)" in result for result in results)


@pytest.mark.parametrize(("low", "large"), [(torch.bfloat16, 256), (torch.float16, 2048)])
def test_a_single_precision_gradient_is_not_added_up_in_16_bits(low, large):
    """The first row gives `large` and another 1, whose sum 16 bits cannot hold.

    Ranks part the first row from the last, and micro-batches part it from the second.
    """

    def gradient(layer, shape, uses, other_row):
        slopes = torch.zeros(7, 1)
        slopes[0], slopes[other_row] = large, 1
        layer.zero_grad()
        with torch.autocast("mesh", low):
            outputs = [layer(torch.full(shape, use, device="mesh", dtype=torch.float32)) for use in (1, 0)[:uses]]
        sum((output.float().flatten(1) * slopes.to("mesh")).sum() for output in outputs).backward()
        return set(layer.weight.grad.flatten().tolist()), splits_every_weight_gradient()

    split = []
    for width, uses in itertools.product((2, 3, 5), (1, 2)):
        for layer, shape in ((nn.Linear(width, 2), (7, width)), (nn.Conv1d(width, 2, 1), (7, width, 1))):
            found, splits = zip(*(gradient(layer.to("mesh"), shape, uses, row) for row in (1, 6)), strict=True)
            split.append(all(splits))
            assert found[0] | found[1] <= {large, large + 1}
            assert {large + 1} in found or not split[-1]
    assert any(split) or torch.cuda.get_device_name().startswith("Meshwright (1 ")


@pytest.mark.parametrize("kind", [partial(nn.LSTM, proj_size=3), nn.GRU, nn.RNN])
def test_recurrent_layers_compute_in_16_bits(kind):
    torch.manual_seed(0)
    original, x = kind(4, 5), torch.randn(3, 6, 4)
    model = copy.deepcopy(original).to("mesh")
    with torch.autocast("mesh", torch.bfloat16):
        output = model(x.to("mesh"))[0]
    assert output.dtype == torch.bfloat16
    output.float().sum().backward()
    original(x)[0].sum().backward()
    for ours, exact in zip(model.parameters(), original.parameters(), strict=True):
        assert (ours.grad.cpu() - exact.grad).norm() < 4 * torch.finfo(torch.bfloat16).eps * exact.grad.norm()


@pytest.mark.parametrize("causal", [False, True])
def test_a_transformer_is_no_further_from_double_precision_than_in_eager_pytorch(causal):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(64, 4, 128, dropout=0, activation="gelu", batch_first=True, norm_first=True)
    original = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    x, target = torch.randn(2, 6, 48, 64)
    mask = torch.ones(48, 48, dtype=torch.bool).triu(1) if causal else None

    def gradient(device, dtype):
        model = copy.deepcopy(original).to(device, dtype)
        with torch.autocast(device, torch.bfloat16):
            output = model(x.to(device, dtype), mask.to(device) if causal else None, is_causal=causal)
        F.mse_loss(output, target.to(device, dtype)).backward()
        return torch.cat([weight.grad.cpu().flatten() for weight in model.parameters()])

    exact = gradient("cpu", torch.float64)
    ours, eager = ((gradient(device, torch.float32) - exact).norm() for device in ("mesh", "cpu"))
    # Both are the noise of rounding, which differs a little with the plan and the processor.
    assert ours / eager < 1.05


@pytest.mark.parametrize("low", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_loss_on_16_bit_scores_is_worked_out_in_single_precision(low, reduction):
    torch.manual_seed(0)
    scores, labels, weights = (5 * torch.randn(12, 700)).to(low), torch.randint(700, (12,)), torch.rand(700)
    labels[3] = -100
    leaf, exact = scores.to("mesh").requires_grad_(), scores.float().requires_grad_()
    with torch.autocast("mesh", low):
        loss = F.cross_entropy(leaf, labels.to("mesh"), weights.to("mesh"), reduction=reduction)
    expected = F.cross_entropy(exact, labels, weights, reduction=reduction)
    loss.sum().backward()
    expected.sum().backward()
    torch.testing.assert_close(loss.cpu(), expected)
    torch.testing.assert_close(leaf.grad.cpu(), exact.grad.to(low))


@pytest.mark.parametrize("low", [torch.bfloat16, torch.float16])
def test_a_matmul_of_16_bits_can_give_single_precision(low):
    torch.manual_seed(0)
    a, b, addend = torch.randn(3, 8, 16).to(low), torch.randn(3, 16, 4).to(low), torch.randn(3, 8, 4)
    product = a.float() @ b.float()
    a, b, sums = a.to("mesh"), b.to("mesh"), addend.to("mesh")
    wide = {"out_dtype": torch.float32}
    torch.testing.assert_close(torch.bmm(a, b, **wide).cpu(), product)
    torch.testing.assert_close(torch.mm(a[0], b[0], **wide).cpu(), product[0])
    torch.testing.assert_close(torch.baddbmm(sums, a, b, alpha=2, **wide).cpu(), addend + 2 * product)
    torch.addmm(sums[0], a[0], b[0], **wide, out=sums[0])
    torch.testing.assert_close(sums[0].cpu(), addend[0] + product[0])


@pytest.mark.parametrize("options", [{}, {"stride": 2}, {"padding": 1}, {"groups": 2}], ids=str)
def test_the_gradient_of_a_window_of_one_pixel_between_other_convolutions(options):
    torch.manual_seed(0)
    original = nn.Sequential(nn.Conv2d(3, 24, 3), nn.Conv2d(24, 40, 1, **options), nn.Conv2d(40, 8, 3))
    x = torch.randn(6, 3, 13, 11)

    def gradient(device, dtype):
        model = copy.deepcopy(original).to(device, dtype)
        with torch.autocast(device, torch.bfloat16):
            output = model(x.to(device, dtype))
        output.to(dtype).square().mean().backward()
        return model[1].weight.grad.cpu()

    exact = gradient("cpu", torch.float64)
    assert (gradient("mesh", torch.float32) - exact).norm() < torch.finfo(torch.bfloat16).eps * exact.norm()
