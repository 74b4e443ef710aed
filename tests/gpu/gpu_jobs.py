"""What the tests on real GPUs and on the host GPU both run."""

import json
import os
import subprocess
from functools import partial
from pathlib import Path

import jobs
import pytest
from host_gpu import PROGRAMS
from jobs import ROOT, assert_conforms
from meshwright._platform import library_folders

needs_host_gpu = pytest.mark.skipif(not (PROGRAMS / "host_gpu").exists(), reason="PyTorch has no CUDA")
# The fixed rates are a CPU's.
launch = partial(jobs.launch, measures=True)

HERE = Path(__file__).parent
ON_DEVICE = ROOT / "tests" / "on_device"
MODELS = ["gpt2", "llama", "bert", "resnet18", "unet"]
SEARCH_PATH = {"PYTHONPATH": f"{ROOT / 'tests'}:{ROOT / 'tests' / 'sweeps'}:{os.environ.get('PYTHONPATH', '')}"}

# Each batch is large enough for shared memory, and is overwritten as soon as it has been sent.
FEED = """
import torch
batch = torch.empty(64, 4099)
weight = torch.nn.Parameter(torch.zeros(4099, 2, device="mesh"))
optimizer = torch.optim.SGD([weight], 1 / 64)
for step in range(1, 31):
    optimizer.zero_grad()
    (batch.fill_(step).to("mesh") @ weight).sum().backward()
    batch.zero_()
    optimizer.step()
print(weight.unique().tolist(), sum("meshwright-inputs" in line for line in open("/proc/self/maps")))
"""


# Pooling one image of one channel has nothing to split, so each rank computes its gradient. The last product is
# split by its rows, which are all alike, and so shows each rank's copy.
REPEATED_ATOMICS = """
import meshwright as mw, torch, torch.nn.functional as F
torch.manual_seed(0)
weight = torch.nn.Parameter(torch.randn(1, 1, 24, 24).cuda())
kernel = torch.randn(1, 1, 3, 3).cuda()
optimizer = torch.optim.SGD([weight], 0.5)
for _ in range(8):
    optimizer.zero_grad()
    (F.adaptive_avg_pool2d(weight, 17).sin().sum() + F.conv2d(weight, kernel).sin().sum()).backward()
    optimizer.step()
copy = mw.pin(weight.detach().view(1, -1), mw.Broadcast())
rows = mw.pin(mw.pin(torch.ones(2, 1).cuda(), mw.Split(0)) * copy, mw.Split(0)).cpu()
print(rows[0].equal(rows[1]))
"""

DETERMINISTIC = """
import torch, torch.nn.functional as F
torch.use_deterministic_algorithms(True)
torch.manual_seed(0)
x, w = torch.randn(4, 8, 16, 16).cuda().requires_grad_(), torch.randn(8, 8, 3, 3).cuda().requires_grad_()
y = F.conv2d(x, w)
y = F.scaled_dot_product_attention(y[..., :8], y[..., :8], y[..., :8]).flatten()
torch.zeros(7).cuda().index_add(0, torch.randint(7, y.shape).cuda(), y).square().sum().backward()
print(x.grad.flatten().tolist(), w.grad.flatten().tolist())
try:
    F.grid_sample(x, torch.rand(4, 5, 5, 2).cuda(), align_corners=True).sum().backward()
    x.grad.cpu()
except RuntimeError as error:
    print("does not have a deterministic implementation" in str(error))
"""


def assert_copies_stay_equal(outcome):
    assert outcome.succeeded().out == "True\n"


def assert_deterministic(run):
    first, second = run().succeeded(), run().succeeded()
    assert first.out == second.out
    assert first.out.endswith("\nTrue\n")
    assert first.report["calibration_seconds"] == 0


def pinned(pins):
    return [word for pin in pins.split() for word in ("--set", f"parallel.{pin}")]


def assert_nccl_conforms(ranks, gpus, env=os.environ):
    libraries = os.pathsep.join([*map(str, library_folders()), *filter(None, [env.get("LD_LIBRARY_PATH")])])
    command, env = [PROGRAMS / "cuda_conformance", str(ranks), gpus], env | {"LD_LIBRARY_PATH": libraries}
    assert_conforms(subprocess.run(command, capture_output=True, text=True, timeout=300, env=env))


def run_on_device(options, *files, **more):
    return launch(*options, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *files, cwd=ROOT, **more)


def assert_feeds_through_shared_memory(outcome):
    weights, buffers = outcome.succeeded().out.split()
    assert weights == f"[{-sum(range(1, 31))}.0]"
    assert 1 <= int(buffers) <= 4


def assert_models_train_as_on_the_cpu(options, names, environment=None, **more):
    environment = os.environ | (environment or {}) | SEARCH_PATH
    outcome = launch(*options, HERE / "gpu_models.py", *names, env=environment, **more).succeeded()
    distances = json.loads(outcome.out)
    assert list(distances) == names
    assert {name: far for name, far in distances.items() if not far < (5e-2 if "bf16" in name else 1e-3)} == {}
    assert (outcome.report["ranks"][0]["device"], outcome.report["host_ops"]) == ("cuda", {})
