"""What test_compile.py runs inside one launched job."""

import copy
import gc
import weakref

import meshwright as mw
import pytest
import torch
import torch.nn.functional as F
from comparing import assert_same_as_eager, on_host
from meshwright.compile import _compiled_graph
from meshwright.compile._program import Program
from torch import nn
from torch.utils.checkpoint import checkpoint


class Watch:
    """Why graphs have run op by op, and how often any has run in Python."""

    def __init__(self):
        self.reasons, self.runs = [], 0


@pytest.fixture(autouse=True)
def watch(monkeypatch):
    torch.compiler.reset()
    seen, plain_run = Watch(), Program.run

    def counted_run(*args):
        seen.runs += 1
        return plain_run(*args)

    monkeypatch.setattr(Program, "run", counted_run)
    monkeypatch.setattr(_compiled_graph.CompiledGraph, "_explain", lambda _, reason: seen.reasons.append(reason))
    yield seen
    assert seen.reasons == []


def expect_op_by_op(watch, words):
    assert watch.reasons and all(words in reason for reason in watch.reasons), watch.reasons
    watch.reasons.clear()


def assert_same(got, expected):
    torch.testing.assert_close(on_host(got), on_host(expected), rtol=1e-9, atol=1e-9)


def check(function, use, **options):
    """`use(function, make)` gives the same, gradients included, compiled on the device and eagerly on the CPU."""
    compiled = torch.compile(function, **options)
    assert_same_as_eager(lambda make: use(compiled if make.device == "mesh" else function, make))


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU(True), nn.Linear(8, 3)).double()


def train(model, call, device, rows=(5, 5, 7, 5)):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    batches = torch.Generator().manual_seed(1)
    for count in rows:
        optimizer.zero_grad()
        for _ in range(2):
            call(torch.randn(count, 6, generator=batches).double().to(device)).square().mean().backward()
        optimizer.step()
    return model.state_dict(), [p.grad for p in model.parameters()]


@pytest.mark.parametrize("device", ["mesh", "cpu"])
def test_training_equals_eager_and_runs_the_graph_once_for_each_shape(watch, device):
    model, expected = network().to(device), network()
    assert_same(train(model, torch.compile(model, dynamic=True), device), train(expected, expected, "cpu"))
    assert watch.runs == 2


def test_attention_is_traced_with_symbolic_sizes(watch):
    def attend(x, mask):
        heads = x.view(len(x), -1, 2, 4).transpose(1, 2)
        return F.scaled_dot_product_attention(heads, heads, heads, mask).transpose(1, 2).view_as(x)

    def use(f, make):
        return [f(make(3, time, 8), make.flags(time, time) | torch.eye(time).bool().to(make.device)) for time in (5, 6)]

    counts = torch._dynamo.utils.counters["stats"]
    before = counts["unique_graphs"]
    check(attend, use, dynamic=True, fullgraph=True)
    assert counts["unique_graphs"] == before + 1


@pytest.mark.parametrize("device", ["mesh", "cpu"])
def test_results_that_share_memory_see_later_writes(device):
    def parts(x, other):
        y = x * 2
        return {"whole": y, "rest": [y[1:], None, other[0], 3], "same": y}

    def use(f, device):
        x = torch.arange(6.0, device=device).view(3, 2).requires_grad_()
        other = torch.ones(2, 4, device=device)[:, ::2]
        results = f(x, other)
        results["rest"][0].mul_(3)
        results["rest"][2].add_(1)
        results["whole"].square().sum().backward()
        return results, other, x.grad

    assert_same(use(torch.compile(parts), device), use(parts, "cpu"))


@pytest.mark.parametrize("device", ["mesh", "cpu"])
def test_writes_reach_the_inputs_and_their_aliases(device):
    def write(part, whole):
        part.add_(1)
        return whole * 2

    def use(f, device):
        a, b = torch.zeros(2, 4, device=device), torch.zeros(2, 4, device=device)
        return f(a[1], a), f(a[1], b), a, a._version > 0

    assert_same(use(torch.compile(write), device), use(write, "cpu"))


def test_a_write_to_an_input_with_a_history_keeps_its_gradient(watch):
    check(lambda x: x.relu_() * 2, lambda f, make: [f(y := make(4, 3) * 3), y])
    expect_op_by_op(watch, "writes in place")


def test_gradients_follow_the_results_that_are_used():
    compiled = torch.compile(lambda a, b, c: ((a + c).sin(), b.cos(), a.detach().argmax()))
    a, b, c = (torch.ones(3, device="mesh", requires_grad=True) for _ in range(3))
    first, second, index = compiled(a, b, c)
    assert not index.requires_grad
    for _ in range(2):
        first.sum().backward(retain_graph=True)
    assert b.grad is None
    second.sum().backward()
    ones = torch.ones(3)
    assert_same([a.grad, b.grad, c.grad], [2 * (2 * ones).cos(), -ones.sin(), 2 * (2 * ones).cos()])
    with pytest.raises(RuntimeError, match="a second time"):
        first.sum().backward()


def test_a_second_derivative_works(watch):
    def use(f, make):
        x, weight = make(4, 3), make(3, 3)
        y = x * 2
        return torch.autograd.grad(f(x, y, weight).sum(), x, create_graph=True)

    check(lambda x, y, weight: (x @ weight).tanh() * y, use)
    expect_op_by_op(watch, "differentiated twice")


def test_a_custom_function_and_graph_breaks_work():
    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.view_as(x)

        @staticmethod
        def backward(ctx, gradient):
            return -gradient

    def function(x):
        y = Reverse.apply(x)
        kept = y[y > 0]
        return kept * 2 + torch.tensor(1.5) if kept.sum() > 0 else kept

    check(function, lambda f, make: [f(make(4, 3)) for _ in range(2)])


@pytest.mark.parametrize("twice", [False, True])
def test_each_replay_draws_as_eager_does(watch, twice):
    def noisy(x):
        y = checkpoint(lambda x: F.dropout(x.sin()) * x, x, use_reentrant=False)
        return (y if twice else F.scaled_dot_product_attention(y, y, y, dropout_p=0.5)) + torch.rand_like(x)

    def use(f):
        torch.manual_seed(3)
        x = torch.randn(2, 2, 5, 4, device="mesh", dtype=torch.float64, requires_grad=True)
        results = [f(x) for _ in range(2)]
        gradients = [torch.autograd.grad(result.sum(), x, create_graph=twice) for result in results]
        return results, gradients, torch.rand(3, device="mesh")

    assert_same(use(torch.compile(noisy, fullgraph=True)), use(noisy))
    if twice:
        expect_op_by_op(watch, "differentiated twice")


def test_a_float_that_always_changes_stops_costing_captures(watch, monkeypatch):
    captures, plain = [], _compiled_graph.Capture
    monkeypatch.setattr(_compiled_graph, "Capture", lambda *args: captures.append(1) or plain(*args))
    compiled = torch.compile(lambda x, scale: x * scale)
    x = torch.ones(2, device="mesh", dtype=torch.float64)
    with torch._dynamo.config.patch(recompile_limit=2, fail_on_recompile_limit_hit=True):
        results = [compiled(x, step / 7) for step in range(1, 30)]
    assert_same(results, [x * (step / 7) for step in range(1, 30)])
    assert len(captures) == 1 + _compiled_graph.FREE_CAPTURES
    expect_op_by_op(watch, "sizes and numbers")


def test_sizes_that_come_from_a_computed_scale_begin_a_new_graph():
    def shrink(image):
        return F.interpolate(image.sin(), scale_factor=4 / min(image.shape[2:]), recompute_scale_factor=True).cos()

    counts = torch._dynamo.utils.counters["stats"]
    before = counts["unique_graphs"]
    check(shrink, lambda f, make: f(make(2, 3, 8, 12)), dynamic=True)
    assert counts["unique_graphs"] > before + 1


def test_a_recurrent_cell_is_traced_with_symbolic_sizes():
    def use(f, make):
        return [f(make(rows, 3), make(rows, 2), make(8, 3), make(8, 2)) for rows in (4, 5)]

    check(lambda x, state, a, b: torch.lstm_cell(x, (state, state), a, b)[0], use, dynamic=True, fullgraph=True)


def test_a_checkpoint_around_compiled_code_recomputes_it(watch):
    check(lambda x: x.sin() * x, lambda f, make: checkpoint(f, make(4, 3), use_reentrant=False))
    expect_op_by_op(watch, "must see each op")


def test_a_moving_slice_replays_one_capture(watch):
    data = torch.arange(400.0).view(100, 4)
    resident, compiled = data.to("mesh"), torch.compile(lambda x: x.square().sum())
    for start in range(0, 60, 3):
        assert compiled(resident[start : start + 3]).item() == data[start : start + 3].square().sum()
    assert watch.runs <= 4


def test_a_read_inside_a_graph_leaves_the_modes_as_they_were(watch):
    def function(x):
        with torch.no_grad(), torch.autocast("mesh", torch.bfloat16):
            count = (x > 0).sum().item()
        return x * count

    x = torch.tensor([1.0, -1, 2], device="mesh", requires_grad=True)
    result = torch.compile(function, fullgraph=True)(x)
    assert result.requires_grad and result.tolist() == [2, -2, 4] and not torch.is_autocast_enabled("mesh")
    expect_op_by_op(watch, "reads a value")


def test_tensors_on_the_cpu_are_not_frozen_into_a_capture(watch):
    uploading = torch.compile(lambda x, scale: x.to("mesh") * scale + torch.arange(3, device="cpu").to("mesh"))
    for number in (1.0, 2.0):
        result = uploading(torch.full((3,), number), torch.tensor(number))
        assert result.tolist() == [number**2 + index for index in range(3)]
    assert watch.reasons == []

    def noisy(x):
        return x + torch.rand(3).to(x.device)

    def use(f):
        torch.manual_seed(0)
        return [f(torch.ones(3, device="mesh")) for _ in range(2)]

    assert_same(use(torch.compile(noisy)), use(noisy))
    expect_op_by_op(watch, "random numbers on the CPU")


def test_a_script_for_cuda_compiles():
    def function(x, weight):
        with torch.autocast("cuda", torch.bfloat16):
            return (x.cuda() + torch.arange(4, device="cuda") + torch.ones(4).to("cuda")) @ weight

    weight = torch.eye(4, device="cuda", requires_grad=True)
    result = torch.compile(function, backend="inductor", mode="reduce-overhead", fullgraph=True)(
        torch.ones(2, 4), weight
    )
    result.sum().backward()
    assert result.dtype == torch.bfloat16 and result.tolist() == [[2, 3, 4, 5]] * 2
    assert weight.grad[:, 0].tolist() == [4, 6, 8, 10]


def test_a_cpu_model_is_uploaded_again_only_where_it_has_changed():
    from meshwright.compile._host_graph import _MIRRORS

    model = network().eval()
    x = torch.randn(4, 6).double()

    def function(x):
        return model(x) + torch.ones(3) + torch.zeros(3, device="cpu")

    compiled = torch.compile(function)
    with torch.inference_mode():
        assert_same(compiled(x), function(x))
    first = {name: _MIRRORS.get(tensor).tensor for name, tensor in model.named_parameters()}
    model[0].weight.data.add_(1)
    model[3].bias.detach().numpy()[1] = 5
    model[1].running_mean.data.add_(1)
    result = compiled(x)
    assert result.device.type == "cpu" and result.requires_grad
    assert_same(result, function(x))
    changed = {name for name, tensor in model.named_parameters() if _MIRRORS.get(tensor).tensor is not first[name]}
    assert changed == {"0.weight", "3.bias"}
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.compile(nn.Linear(6, 2))(x.float()).dtype == torch.bfloat16


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleList([nn.Linear(4, 4, bias=False)])

    def forward(self, x):
        return self.parts[0](x)


@pytest.mark.parametrize("way", ["whole", "wrapped layers", "layers in place"])
def test_ops_keep_their_modules_and_pins(way):
    model = nn.Sequential(*(Layer() for _ in range(10))).to("mesh")
    layers, call = list(model), model
    if way == "whole":
        call = torch.compile(model)
    for index, layer in enumerate(layers):
        if way == "wrapped layers":
            model[index] = torch.compile(layer)
        elif way == "layers in place":
            layer.compile()
    for stage in (-1, 0):
        mw.options(layers[9]).stage = None if stage < 0 else stage
        model.zero_grad()
        result = call(torch.ones(2, 4, device="mesh"))
        assert "CompiledFunction" in result.grad_fn.name()
        assert torch.ops.meshwright.scope_of(result)[:2] == ("9.parts.0", stage)
        result.sum().backward()
        path, _, _, backward = torch.ops.meshwright.scope_of(layers[4].parts[0].weight.grad)
        assert (path, backward) == ("4.parts.0", True)


def test_a_slice_of_a_model_does_not_break_the_graph():
    model = network().to("mesh")
    x = torch.randn(4, 8, device="mesh", dtype=torch.float64)
    assert_same(torch.compile(lambda x: model[1:](x), fullgraph=True)(x), model[1:](x))


def test_a_step_may_be_compiled_with_its_optimizer():
    def train_with(wrap, device):
        model = network().to(device)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)

        @wrap
        def step(x):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()

        for _ in range(3):
            step(torch.randn(5, 6).double().to(device))
        return model.state_dict()

    assert_same(train_with(torch.compile, "mesh"), train_with(lambda step: step, "cpu"))


def test_a_capture_keeps_no_model_alive():
    model = network().to("mesh")
    twin, weight = copy.deepcopy(model), weakref.ref(model[0].weight)
    compiled = torch.compile(lambda model, x: model(x))
    x = torch.randn(4, 6, device="mesh", dtype=torch.float64)
    assert_same(compiled(model, x), compiled(twin, x))
    del model
    gc.collect()
    assert weight() is None
