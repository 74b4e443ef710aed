"""`meshwright plan`, and the measurements that plans rest on."""

import os
from pathlib import Path

from jobs import COMPARED_TRAINING, ROOT, launch

# Its weights would take 32 GiB.
HUGE = """
import resource, torch
with torch.device("mesh"):
    blocks = [torch.nn.Sequential(torch.nn.Linear(16384, 16384), torch.nn.ReLU()) for _ in range(32)]
model = torch.nn.Sequential(*blocks)
optimizer = torch.optim.AdamW(model.parameters())
while True:
    optimizer.zero_grad()
    loss = model(torch.randn(4096, 16384, device="mesh")).square().mean()
    loss.backward()
    optimizer.step()
    print("loss", loss.item(), "GiB", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 20)
"""


def test_a_huge_model_is_planned_for_a_described_cluster(script):
    cluster = ROOT / "configs" / "clusters" / "h100-8x8.yaml"
    outcome = launch("--cluster", cluster, "--details", script(HUGE), verb="plan").succeeded()
    assert "loss 1.0 GiB 0" in outcome.out
    assert "placeholder" in outcome.err
    for label in ("layout", "rows", "time", "memory", "moved", "runners-up", "planning"):
        assert f"\n  {label} " in outcome.out
    assert "\n31.0\n" in outcome.out
    plan = outcome.report["plans"][-1]
    assert plan["runs"] == 0
    assert 0 < plan["predicted_peak_bytes"] < 80e9


SAVES = """
import sys, torch
model = torch.nn.Linear(8, 8).to("mesh")
model(torch.ones(4, 8, device="mesh")).sum().backward()
torch.optim.SGD(model.parameters(), 0.1).step()
state = {name: value.cpu() for name, value in model.state_dict().items()}
torch.save(state, sys.argv[1])
"""


def test_planning_computes_nothing_and_stops_before_weights_are_saved(script, tmp_path):
    outcome = launch("--nodes", 2, script(SAVES), tmp_path / "model.pt", verb="plan").succeeded()
    assert "more devices will not help" in outcome.out
    assert "it reads a weight" in outcome.err
    assert not (tmp_path / "model.pt").exists()
    assert [rank["flops"] for rank in outcome.report["ranks"]] == [0, 0]


def test_pins_are_checked_against_the_described_cluster(script):
    outcome = launch("--cluster", "h100-8x8", "--set", "parallel.tensor=3", script(SAVES), verb="plan")
    assert outcome.code == 2
    assert "parallel.tensor (3) does not divide the cluster's 64 ranks" in outcome.err


def test_a_cluster_is_measured_once_and_again_if_the_cache_is_damaged(script, tmp_path):
    def seconds():
        environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
        outcome = launch("--nodes", 2, script(COMPARED_TRAINING), env=environment).succeeded()
        assert all(rank["peak_bytes"] < 2**20 for rank in outcome.report["ranks"])
        return outcome.report["calibration_seconds"]

    assert seconds() > 0
    assert seconds() == 0
    (cached,) = Path(tmp_path, "meshwright").glob("cluster-*")
    cached.write_text("nodes: [")
    assert seconds() > 0
