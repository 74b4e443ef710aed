"""Results have the types and strides of the real kernels, in the cases that PyTorch's op samples lack."""

import pytest
import torch
from comparing import Maker, has_gpus, on_host
from torch import nn

NORMS = {
    "layer": lambda: nn.LayerNorm(6),
    "bare layer": lambda: nn.LayerNorm(6, elementwise_affine=False),
    "group": lambda: nn.GroupNorm(2, 4),
    "batch": lambda: nn.BatchNorm2d(4),
    "instance": lambda: nn.InstanceNorm2d(4, affine=True),
    "rms": lambda: nn.RMSNorm(6),
}


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("wide_weights", [False, True])
def test_norms_train_on_16_bit_inputs(dtype, wide_weights):
    def passes(device):
        results = {}
        for name, make_norm in NORMS.items():
            make, norm = Maker(device, dtype=dtype), make_norm().to(device, torch.float32 if wide_weights else dtype)
            y = norm(x := make(3, 4, 5, 6))
            results[name] = y, *torch.autograd.grad(y, [x, *norm.parameters()], make.data(*y.shape))
        return on_host(results)

    tolerance = 4 * torch.finfo(dtype).eps
    torch.testing.assert_close(passes("mesh"), passes("cpu"), rtol=tolerance, atol=8 * tolerance)


@pytest.mark.parametrize("compiles", [False, True])
def test_a_view_of_a_channels_last_networks_result_is_legal(compiles, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)

    def rows(device):
        torch.manual_seed(0)
        layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReflectionPad2d(1), nn.GroupNorm(2, 8), nn.PixelShuffle(2)
        # CUDA keeps the layout only through the first two, and not in double precision.
        layers, dtype = (layers[:2], torch.float32) if has_gpus() else (layers, torch.float64)
        model = nn.Sequential(*layers).to(device, dtype, memory_format=torch.channels_last)
        y = (torch.compile(model) if compiles and device == "mesh" else model)(
            Maker(device, dtype=dtype).data(2, 3, 6, 6)
        )
        y.flatten(1).sin().mean().backward()
        return on_host([y.permute(0, 2, 3, 1).view(-1, 2), model[0].weight.grad])

    torch.testing.assert_close(rows("mesh"), rows("cpu"))


@pytest.mark.parametrize(
    "name", ["eigh", "eigvalsh", "svd", "svdvals", "pinv", "matrix_rank", "eig", "cholesky", "inv"]
)
def test_linear_algebra_raises_at_its_line_what_the_cpu_raises(name):
    def outcome(device):
        matrices = torch.stack([torch.eye(4), torch.full((4, 4), 0 if name == "inv" else torch.nan)]).to(device) * 2
        with pytest.raises(RuntimeError) as caught:
            getattr(torch.linalg, name)(matrices)
        return caught.type, str(caught.value), matrices[0].sum().item()

    assert outcome("mesh") == outcome("cpu")


def test_the_inverse_of_a_singular_factor_raises_at_its_line():
    with pytest.raises(torch.linalg.LinAlgError):
        torch.cholesky_inverse(torch.zeros(3, 3, device="mesh"))
