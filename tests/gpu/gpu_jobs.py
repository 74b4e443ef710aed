"""What the tests with and without GPUs both run."""

import json
import os
from pathlib import Path

from jobs import ROOT, launch

HERE = Path(__file__).parent
MODELS = ["gpt2", "llama", "bert", "resnet18", "unet"]
SEARCH_PATH = {"PYTHONPATH": f"{ROOT / 'tests'}:{ROOT / 'tests' / 'sweeps'}"}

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


def assert_feeds_through_shared_memory(outcome):
    weights, buffers = outcome.succeeded().out.split()
    assert weights == f"[{-sum(range(1, 31))}.0]"
    assert 1 <= int(buffers) <= 4


def assert_models_train_as_on_the_cpu(options, names, environment=None, **more):
    environment = os.environ | SEARCH_PATH | (environment or {})
    outcome = launch(*options, HERE / "gpu_models.py", *names, env=environment, **more).succeeded()
    distances = json.loads(outcome.out)
    assert list(distances) == names
    assert {name: far for name, far in distances.items() if not far < (5e-2 if "bf16" in name else 1e-3)} == {}
    assert (outcome.report["ranks"][0]["device"], outcome.report["host_ops"]) == ("cuda", {})
