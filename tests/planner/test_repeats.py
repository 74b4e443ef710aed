import pytest
from jobs import launch

REPEATING = """
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(12, 24), nn.Linear(24, 6)
    def forward(self, x):
        BODY
found = []
for device in "mesh", "cpu":
    torch.manual_seed(0)
    model = Net().to(device)
    x = torch.randn(2, 8, 12).to(device)
    one, other = model(x)
    (one.square().mean() + other.sin().mean()).backward()
    torch.mesh.synchronize()
    one.detach().mul_(3)
    found.append([one, other, *(weight.grad for weight in model.parameters())])
"""
COMPARISON = "torch.testing.assert_close(*found, check_device=False)"
TWICE = "y = self.first(x).relu() * self.first(x).tanh(); return self.last(y).neg(), self.last(y).neg()"


def count(script, body, name):
    text = (
        launch("--nodes", 1, "--devices-per-node", 1, "--details", script(REPEATING.replace("BODY", body)), verb="plan")
        .succeeded()
        .out
    )
    return sum(line.removeprefix("  backward").split()[0] == name for line in text.splitlines() if "->" in line)


def test_a_layer_that_gets_the_same_input_twice_runs_once(script):
    assert count(script, TWICE, "addmm") == 2


def test_a_mean_and_a_variance_share_a_sum(script):
    body = "y = self.first((x - x.mean(-1, keepdim=True)) / {}.std(-1, keepdim=True)); return self.last(y), y"
    assert count(script, body.format("x"), "sum.dim_IntList") + 1 == count(
        script, body.format("x.abs()"), "sum.dim_IntList"
    )


@pytest.mark.parametrize(
    "body, matmuls",
    [
        ("return self.last(self.first(x * 2)), self.last(self.first(x * 3))", 4),
        ("return self.last(self.first(x + torch.rand_like(x))), self.last(self.first(x + torch.rand_like(x)))", 4),
        ("y = self.first(x); x.neg_(); return self.last(y.detach()), self.first(x)", 3),
        ("y = checkpoint(lambda x: self.first(x).sin(), x, use_reentrant=False); return self.last(y), y", 3),
        ("y = self.first(x); return sum(self.last(y * k) for k in range(5)), self.first(x)", 7),
    ],
    ids=["numbers", "draws", "overwritten", "checkpointed", "distant"],
)
def test_work_that_differs_or_is_repeated_to_save_memory_stays(script, body, matmuls):
    assert count(script, body, "addmm") == matmuls


@pytest.mark.parametrize("kind", ["data", "tensor", "pipeline"])
def test_merged_results_are_right_and_can_be_changed_apart(script, kind):
    job = script(REPEATING.replace("BODY", TWICE) + COMPARISON)
    launch("--devices-per-node", 2, "--set", f"parallel.{kind}=2", job).succeeded()
