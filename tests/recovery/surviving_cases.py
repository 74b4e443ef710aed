"""A script goes on after a run has failed. test_surviving.py runs these inside jobs with a memory.limit of 48 MiB."""

import contextlib
import copy

import meshwright as mw
import pytest
import torch
import torch.nn.functional as F
from comparing import on_host
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

TOO_MANY_ROWS = 40_000


class Trainee:
    def __init__(self, device, make_optimizer=torch.optim.AdamW, compiles=False):
        torch.manual_seed(0)
        layers = nn.Linear(8, 512), nn.BatchNorm1d(512), nn.Tanh(), nn.Linear(512, 4)
        self.device, self.model = device, nn.Sequential(*layers).double().to(device)
        self.forward = torch.compile(self.model) if compiles and device == "mesh" else self.model
        self.optimizer = make_optimizer(self.model.parameters(), lr=0.01)
        self.scale = torch.full((8,), 4.0).double().to(device).sqrt()  # Still to be computed when the first step fails.
        self.total = torch.zeros((), dtype=torch.double, device=device)

    def step(self, seed, rows=16, label=0, passes=1, read=None):
        draws = torch.Generator().manual_seed(seed)
        for _ in range(passes):
            inputs, labels = torch.randn(rows, 8, generator=draws).double(), torch.randint(4, (rows,), generator=draws)
            labels[3] = label
            loss = F.cross_entropy(self.forward(inputs.to(self.device) * self.scale), labels.to(self.device))
            self.total += loss.detach()
            if read == "early":
                loss.item()
            loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        if read == "late":
            loss.item()

    def state(self):
        optimizer = {key: state for key, state in self.optimizer.state_dict()["state"].items() if state}
        return copy.deepcopy(on_host([self.model.state_dict(), optimizer, self.total]))


def momentum(weights, lr):
    return torch.optim.SGD(weights, lr, momentum=0.9)


class Rebinding(torch.optim.Optimizer):
    """It makes new tensors at each step, as optimizers that are written by hand often do."""

    def __init__(self, weights, lr):
        super().__init__(weights, {"lr": lr})

    def step(self):
        for weight in self.param_groups[0]["params"]:
            state = self.state[weight]
            state["mean"] = 0.9 * state.get("mean", 0) + weight.grad
            state["count"] = state.get("count", weight.new_zeros(())) + 1
            weight.data.mul_(0.99)
            weight.data = weight.data - self.defaults["lr"] * state["mean"]


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize(
    ("bad_step", "read", "make_optimizer", "compiles"),
    [
        (3, "late", torch.optim.AdamW, False),
        (0, "early", momentum, False),
        (0, None, torch.optim.NAdam, False),
        (2, None, torch.optim.AdamW, True),
        (2, None, Rebinding, False),
    ],
)
def test_after_a_bad_label_all_is_as_on_the_cpu_and_training_goes_on(bad_step, read, make_optimizer, compiles):
    def course(device):
        trainee = Trainee(device, make_optimizer, compiles)
        with pytest.raises(IndexError):
            for step in range(8):
                trainee.step(step, label=9 if step == bad_step else 0, read=read)
        states = [trainee.state()]
        for step in range(3):
            trainee.step(step, read=read)
        return [*states, trainee.state()]

    got, expected = course("mesh"), course("cpu")
    assert_same(got, expected)


@pytest.mark.parametrize("fault", [IndexError, torch.OutOfMemoryError])
def test_weights_and_buffers_that_a_loop_rebinds_go_back_too(fault):
    def course(device, steps):
        torch.manual_seed(0)
        layer, bias = nn.Linear(8, 512).double().to(device), torch.zeros(512).double().to(device).requires_grad_()
        layer.register_buffer("mean", torch.zeros(()).double().to(device))
        with pytest.raises(fault) if steps > 2 else contextlib.nullcontext():
            for step in range(steps):
                rows = TOO_MANY_ROWS if step == 2 and fault is not IndexError else 4
                labels = torch.full((rows,), 600 if step == 2 and fault is IndexError else 1)
                scores = layer(torch.randn(rows, 8).double().to(device)).cumsum(0) + bias
                loss = F.cross_entropy(scores, labels.to(device))
                layer.mean = 0.5 * layer.mean + loss.detach()
                *gradients, for_bias = torch.autograd.grad(loss, [*layer.parameters(), bias])
                moved = parameters_to_vector(layer.parameters()).detach() - parameters_to_vector(gradients)
                vector_to_parameters(moved, layer.parameters())
                bias.data = bias.data - for_bias
                if fault is not IndexError:
                    loss.item()
            loss.item()
        return on_host([layer.state_dict(), bias.detach()])

    assert_same(course("mesh", 5), course("cpu", 2))


def test_only_what_depends_on_the_failed_op_raises():
    table, data = nn.Embedding(4, 2).to("mesh"), torch.arange(6.0).to("mesh")
    before = data * 2
    bad = table(torch.tensor([7]).to("mesh"))
    dependent, after = bad + 1, data + 1
    with pytest.raises(RuntimeError, match="embedding failed") as caught:
        after.tolist(), torch.mesh.synchronize()
    assert f"recorded at {__file__}" in str(caught.value)
    assert (data.sum().item(), before.sum().item(), after.sum().item()) == (15, 30, 21)
    for use in dependent.cpu, dependent.exp, lambda: data.copy_(bad.view(-1)[0]):
        with pytest.raises(IndexError, match="this tensor has no value"):
            use()
    assert bad.zero_().sum().item() == 0


@pytest.mark.parametrize(
    ("first", "options"), [(True, {}), (False, {}), (False, {"read": "early"}), (True, {"passes": 2})], ids=str
)
def test_a_step_that_does_not_fit_leaves_no_trace(first, options):
    ours, theirs = Trainee("mesh"), Trainee("cpu")
    for trainee in () if first else (ours, theirs):
        trainee.step(0, **options)
    for rows in 2 * TOO_MANY_ROWS, TOO_MANY_ROWS:
        with pytest.raises(torch.OutOfMemoryError, match="The smallest limit that would work"):
            ours.step(1, rows, **options)
    assert_same(ours.state(), theirs.state())
    for trainee in ours, theirs:
        trainee.step(2, **options)
    assert_same(ours.state(), theirs.state())


def test_a_model_that_is_made_on_the_device_survives_its_first_step():
    with torch.device("mesh"):
        model = nn.Sequential(nn.Linear(8, 512), nn.BatchNorm1d(512))
        nn.init.constant_(model[0].weight, 2).data.mul_(3)
    optimizer = torch.optim.AdamW(model.parameters())
    with pytest.raises(torch.OutOfMemoryError):
        model(torch.randn(4 * TOO_MANY_ROWS, 8, device="mesh")).square().sum().backward()
        optimizer.step()
    assert model[0].weight.unique().tolist() == [6]
    assert model[0].weight.grad is None


def test_a_tensor_that_does_not_fit_leaves_the_others_usable():
    small = torch.ones(3, device="mesh").add_(1)
    huge = torch.ones(1 << 26, device="mesh").cumsum(0)
    with pytest.raises(torch.OutOfMemoryError):
        torch.mesh.synchronize()
    assert (small * 2).sum().item() == 12
    with pytest.raises(torch.OutOfMemoryError):
        huge.cpu()


@pytest.mark.parametrize("save", [torch.save, mw.save])
def test_a_save_that_cannot_finish_leaves_the_earlier_one(tmp_path, save):
    def contents():
        return {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}

    save({"a": torch.ones(2, device="mesh")}, tmp_path / "last")
    before = contents()
    for name in "last", "new":
        with pytest.raises(torch.OutOfMemoryError):
            save({"a": torch.ones(2), "b": torch.ones(1 << 26, device="mesh").cumsum(0)}, tmp_path / name)
    assert contents() == before


@pytest.mark.parametrize("held_share", [0, 0.85])
def test_a_loop_without_reads_needs_room_for_only_some_of_its_batches(held_share):
    held = torch.ones(int(held_share * torch.mesh.mem_get_info()[1] / 4), device="mesh")
    torch.mesh.synchronize()
    model, batch = nn.Linear(1024, 4).to("mesh"), torch.randn(512, 1024)
    with torch.no_grad():
        each = model(batch.to("mesh")).argmax(1).sum().item()
        assert sum(model(batch.to("mesh")).argmax(1).sum() for _ in range(100)).item() == 100 * each
    del held
