"""Every op that a formula can hold gives what PyTorch gives, alone and in chains."""

import math

import pytest
import torch
import torch.nn.functional as F
from comparing import Maker, assert_same_as_eager, on_host

aten = torch.ops.aten
# No -0.0: a sum over ranks does not keep the sign of a zero.
SPECIAL = [
    0.0,
    1.0,
    -1.0,
    0.5,
    0.1,
    -2.5,
    3.0,
    -3.0,
    6.0,
    89.0,
    -104.0,
    30.0,
    -30.0,
    1e-3,
    math.inf,
    -math.inf,
    math.nan,
]

EXACT = {
    "add": lambda x, y: x + y,
    "sub": lambda x, y: x - y,
    "rsub": lambda x, _: 2 - x,
    "mul": lambda x, y: x * y,
    "div": lambda x, y: x / y,
    "neg": lambda x, _: -x,
    "abs": lambda x, _: x.abs(),
    "sign": lambda x, _: x.sign(),
    "sgn": lambda x, _: x.sgn(),
    "maximum": torch.maximum,
    "minimum": torch.minimum,
    "clamp": lambda x, y: (x.clamp(-1, 2), x.clamp(min=y), x.clamp(max=0.25), x.clamp_min(0), x.clamp_max(y)),
    "relu": lambda x, _: x.relu(),
    "threshold_backward": lambda x, y: aten.threshold_backward(x, y, 0),
    "hardtanh": lambda x, y: (F.relu6(x), F.hardtanh(x), aten.hardtanh_backward(y, x, -1, 3)),
    "leaky_relu": lambda x, y: (F.leaky_relu(x, 0.25), aten.leaky_relu_backward(y, x, 0.25, False)),
    "where": lambda x, y: torch.where(x > y, x, y),
    "masked_fill": lambda x, y: (x.masked_fill(y < 0, -math.inf), x.masked_fill(y < 0, y[0, 2])),
    "comparisons": lambda x, y: [
        op(x, z) for op in (aten.lt, aten.le, aten.gt, aten.ge, aten.eq, aten.ne) for z in (y, 0.1)
    ],
    "logic": lambda x, y: (~(x > 0), (x > 0).logical_not(), (x > 0).logical_and(y > 0), (x > 0).logical_or(y > 0)),
    "casts": lambda x, _: [(x * 1.5).to(dtype) for dtype in (torch.half, torch.bfloat16, torch.float, torch.double)],
    "full": lambda x, _: (torch.full_like(x, 0.3), x.new_zeros(3, 5) + 1),
}
ROUNDED = {
    "alpha": lambda x, y: (x.add(y, alpha=0.5), x.sub(y, alpha=2)),
    "addcmul": lambda x, y: x.addcmul(y, y, value=0.25),
    "addcdiv": lambda x, y: x.addcdiv(y, x, value=-2),
    "lerp": lambda x, y: (x.lerp(y, 0.25), x.lerp(y, 0.75), x.lerp(y, y.sigmoid())),
    "pow": lambda x, y: [x.pow(power) for power in (0, 1, 2, 3, -1, -2, 0.5, -0.5, 1.5, y)] + [2**x],
    "roots": lambda x, _: (x.sqrt(), x.rsqrt(), x.reciprocal()),
    "functions": lambda x, _: (x.exp(), x.log(), x.erf(), x.tanh(), x.sigmoid(), F.silu(x)),
    "gelu": lambda x, _: (F.gelu(x), F.gelu(x, approximate="tanh")),
    # Its slope is a difference of larger numbers, whose rounding a large gradient would magnify.
    "gelu_backward": lambda x, y: [
        aten.gelu_backward(y.where(y.isinf(), y.clamp(-1, 1)), x, approximate=way) for way in ("none", "tanh")
    ],
    "hard_gates": lambda x, _: (F.hardsigmoid(x), F.hardswish(x)),
    "hard_gates_backward": lambda x, y: [
        backward(y, sign * x) for backward in (aten.hardsigmoid_backward, aten.hardswish_backward) for sign in (1, -1)
    ],
    "backward": lambda x, y: (aten.tanh_backward(y, x), aten.sigmoid_backward(y, x), aten.silu_backward(y, x)),
    "dropout_backward": lambda x, y: aten.native_dropout_backward(x, y > 0, 1.25),
}


def on_all_pairs(function, numbers, dtype, device):
    """With the ends of the type's range too. The operands are dense and fill whole vectors, as most real ones do."""
    ends = torch.finfo(dtype)
    numbers = [*numbers, ends.max, ends.min, ends.tiny, -ends.tiny, ends.tiny * ends.eps]
    column = torch.tensor(numbers + [2.0] * (32 - len(numbers)), dtype=dtype)[:, None]
    # oneDNN's GELU, unlike ATen's, overflows for the largest numbers.
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        return on_host(function(*(each.contiguous().to(device) for each in torch.broadcast_tensors(column, column.T))))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
def test_exact_ops_are_exact_also_on_special_values(dtype):
    def everything(x, y):
        return {name: function(x, y) for name, function in EXACT.items()}

    got, expected = (on_all_pairs(everything, SPECIAL, dtype, device) for device in ("mesh", "cpu"))
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
def test_the_other_ops_agree_up_to_rounding(dtype):
    def everything(x, y):
        return {name: function(x, y) for name, function in ROUNDED.items()}

    got, expected = (on_all_pairs(everything, SPECIAL, dtype, device) for device in ("mesh", "cpu"))
    torch.testing.assert_close(got, expected, equal_nan=True)


def test_a_chain_reads_operands_of_any_strides_and_types():
    def chain(make):
        x = make(5, 37, 29)
        y = make(29, 5, 37).permute(1, 2, 0) * make(37, 1) + make(5, 74, 29)[:, ::2]
        return (x * y + make.ints(9, 29)).tanh() * make.flags(5, 1, 29) - make.data(dtype=torch.float32), y

    assert_same_as_eager(chain)


@pytest.mark.parametrize("shape", [(3, 5, 7), (2, 8, 4096), (3000, 3, 8), (1, 70, 1)])
def test_sums_of_a_chain_along_any_dimensions(shape):
    def sums(make):
        x, y = make(*shape), make(*shape[::-1]).permute(2, 1, 0)
        return [(x * y + turn).tanh().sum(dims) for turn, dims in enumerate([0, 1, 2, (0, 2), (1, 2), (0, 1, 2)])]

    assert_same_as_eager(sums)


@pytest.mark.parametrize("width", [3, 24, 100, 144, 384, 576, 1000, 1552])
def test_a_chain_reads_numbers_for_each_column_and_slices_of_rows_at_any_width(width):
    def chain(make):
        x, wider = make(90_000 // width, width), make(90_000 // width, width + 16)
        y = (x - make(width)).mul(make(width)).tanh() + wider[:, :width]
        return y, y.square().sum(0)

    assert_same_as_eager(chain)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_sum_of_16_bit_terms_is_rounded_only_once(dtype):
    def sums(device):
        terms = (Maker(device).ints(3, 520, 24).to(dtype) + 1).abs()
        return on_host([terms.sum(0), terms.sum(1), terms.sum(dtype=torch.float32)])

    torch.testing.assert_close(sums("mesh"), sums("cpu"), rtol=torch.finfo(dtype).eps, atol=0)


def test_each_op_of_a_16_bit_chain_rounds_its_own_result():
    def chain(device):
        x = Maker(device).data(3000, dtype=torch.bfloat16)
        return on_host((x * x + x) / (x - 3))

    assert torch.equal(chain("mesh"), chain("cpu"))


@pytest.mark.parametrize("name", ["Adam", "AdamW", "Adamax", "NAdam", "RMSprop", "Adagrad", "Rprop", "ASGD"])
def test_small_and_large_weights_are_updated_as_on_the_cpu(name):
    def train(device):
        make = Maker(device)
        weights = [torch.nn.Parameter(make.data(*shape)) for shape in [(200, 130), (7,), (3, 5), (1,), (130,), ()]]
        optimizer = getattr(torch.optim, name)(weights, lr=0.01, foreach=True)
        for _ in range(3):
            optimizer.zero_grad()
            sum((weight * make.data(*weight.shape)).sin().sum() for weight in weights).backward()
            optimizer.step()
        return on_host(weights)

    torch.testing.assert_close(train("mesh"), train("cpu"), rtol=1e-10, atol=1e-10)
