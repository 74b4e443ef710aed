"""Scripts whose graphs change from step to step, and ops whose shapes or kernels the script's process lacks."""

import pytest
from jobs import launch

LENGTHS = """
import sys, torch, torch.nn.functional as F
from torch import nn

def train(device):
    torch.manual_seed(0)
    block = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True)
    model = nn.Sequential(nn.Embedding(20, 16), nn.TransformerEncoder(block, 2), nn.Linear(16, 20)).double().to(device)
    optimizer = torch.optim.Adam(model.parameters(), eps=1e-3)
    for step in range(30):
        tokens = torch.randint(20, (8 - step % 3, 6 + step % 12)).to(device)
        loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return [weight.detach().cpu() for weight in model.parameters()]

torch.testing.assert_close(train("mesh"), train("cpu"), rtol=0, atol=1e-10)
"""


@pytest.mark.parametrize(
    ("pins", "plans"),
    [("parallel.data=2", 13), ("parallel.pipeline=2 parallel.micro_batches=3 plans.cached_ops=2000", 30)],
)
def test_new_shapes_need_no_search_and_evicted_plans_are_made_again(script, pins, plans):
    settings = [word for pin in pins.split() for word in ("--set", pin)]
    report = launch("--nodes", 2, *settings, script(LENGTHS)).succeeded().report
    assert (len(report["plans"]), report["searches"], report["moves"]) == (plans, 2, 0)
    work = [rank["flops"] for rank in report["ranks"]]
    assert min(work) > 0.4 * sum(work)


WINDOWS = """
import torch, torch.nn.functional as F

def train(device):
    torch.manual_seed(0)
    model = torch.nn.Embedding(9, 9).double().to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    by_time, by_row = torch.randint(9, (200, 4)).to(device), torch.randint(9, (4, 200)).to(device)
    for start in range(0, 190, 5):
        scores = model(by_time[start : start + 5]) * model(by_row[:, start : start + 5]).transpose(0, 1)
        optimizer.zero_grad()
        F.cross_entropy(scores.flatten(0, 1), by_time[start + 1 : start + 6].view(-1)).backward()
        optimizer.step()
    return model.weight.detach().cpu()

torch.testing.assert_close(train("mesh"), train("cpu"), rtol=0, atol=1e-12)
"""


def test_a_moving_slice_of_a_data_set_needs_no_new_plan(script):
    report = launch("--nodes", 2, "--set", "parallel.data=2", script(WINDOWS)).succeeded().report
    assert max(plan["runs"] for plan in report["plans"]) >= 35


FOREIGN = """
import torch, torchvision.ops as ops

@torch.library.custom_op("mine::halve", mutates_args=(), device_types="cpu")
def halve(x: torch.Tensor) -> torch.Tensor:
    return x / 2

def detect(device):
    torch.manual_seed(0)
    corners = torch.rand(30, 2).double().to(device) * 8
    boxes = torch.cat([corners, corners + 4], 1)
    features = torch.rand(1, 3, 12, 12).double().to(device).requires_grad_()
    kept = boxes[ops.nms(boxes, halve(corners[:, 0]), 0.3)]
    pooled = ops.roi_align(features, [kept[kept[:, 0].unique().argsort()[1:]]], 2)
    pooled[pooled > 0.5].sum().backward()
    return pooled.detach().cpu(), features.grad.cpu()

torch.testing.assert_close(detect("mesh"), detect("cpu"))
"""


def test_another_library_s_ops_run_on_workers_that_have_it_and_otherwise_in_the_script(script):
    without = launch("--nodes", 2, script(FOREIGN)).succeeded()
    compiled = {f"torchvision::{name}": 1 for name in ("nms", "roi_align", "_roi_align_backward")}
    assert without.report["host_ops"] == {"mine::halve": 1} | compiled
    assert without.err.count("torchvision::nms runs in the script's process") == 1
    loaded = launch("--nodes", 2, "--set", "cluster.op_libraries=[torchvision]", script(FOREIGN)).succeeded()
    assert loaded.report["host_ops"] == {"mine::halve": 1}


def test_an_op_library_that_cannot_be_used_is_named(script):
    missing = launch("--set", "cluster.op_libraries=[nowhere]", script(""))
    assert missing.code == 1 and "the op library 'nowhere' is neither a file nor a package" in missing.err
    remote = launch("--nodes", "127.0.0.1:1", "--set", "cluster.op_libraries=[torchvision]", script(""))
    assert remote.code == 2 and "Give running ones --op-library" in remote.err
