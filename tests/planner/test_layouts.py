"""Pipelines, micro-batches and steps of several segments, on real workers."""

import re
from pathlib import Path

import pytest
from jobs import CLUSTER, COMPARED_TRAINING, launch, slow_cluster

MODEL = Path(__file__).with_name("tied_model.py")
WEIGHT_BYTES = 8 * (37 * 24 + 6 * (2 * 24 + 25 * 96 + 97 * 24))


def train(ranks, *args, options=(), **pins):
    settings = [word for key, value in pins.items() for word in ("--set", f"parallel.{key}={value}")]
    outcome = launch("--devices-per-node", ranks, *settings, *options, MODEL, *args).succeeded()
    assert float(outcome.out.splitlines()[0]) < 1e-10
    return outcome


def sent(outcome):
    return sum(rank["sent_bytes"] for rank in outcome.report["ranks"])


@pytest.mark.parametrize("schedule", ["gpipe", "1f1b", "zero_bubble"])
def test_a_pipeline_carries_tied_weights_and_skip_connections(schedule):
    outcome = train(3, pipeline=3, micro_batches=5, schedule=schedule)
    assert f"pipeline 3, 5 micro-batches, {schedule}" in outcome.out
    assert outcome.err == ""
    assert {(plan["stages"], plan["micro_batches"]) for plan in outcome.report["plans"]} == {(3, 5)}
    held = [rank["weight_bytes"] for rank in outcome.report["ranks"]]
    assert sum(held) == WEIGHT_BYTES
    assert max(held) < WEIGHT_BYTES / 2


def test_a_tiny_job_runs_on_32_ranks():
    outcome = train(8, options=("--nodes", 4), data=4, tensor=4, pipeline=2, micro_batches=2)
    assert len(outcome.report["ranks"]) == 32
    assert all(rank["flops"] > 0 for rank in outcome.report["ranks"])


def test_evaluation_runs_on_the_weights_where_they_lie():
    without, with_them = (train(2, "--evaluations", count, pipeline=2) for count in (0, 10))
    assert 0 < sent(with_them) - sent(without) < 10 * 37 * 24 * 8  # Less than even the tied weight.
    assert with_them.report["moves"] == without.report["moves"]


def test_a_loop_of_backward_passes_reduces_once_and_does_not_grow():
    few, many = (train(2, "--passes", passes, "--steps", 6, data=2) for passes in (4, 40))
    # Each pass shares only its count of targets.
    assert sent(many) - sent(few) < WEIGHT_BYTES
    assert [plan["ops"] for plan in many.report["plans"]] == [plan["ops"] for plan in few.report["plans"]]
    assert many.report["ranks"][0]["peak_bytes"] < 1.05 * few.report["ranks"][0]["peak_bytes"]


@pytest.mark.parametrize("pins", [{"data": 2}, {"pipeline": 2}])
def test_a_read_before_backward_does_not_move_the_weights(pins):
    few, many = (train(2, "--read", "--steps", steps, **pins) for steps in (5, 15))
    assert "in 2 segments" in many.out
    assert (many.report["moves"], many.report["searches"]) == (few.report["moves"], few.report["searches"])
    # A data-parallel step sends each weight's worth once from each rank.
    assert (sent(many) - sent(few)) / 10 < (2.01 if "data" in pins else 0.5) * WEIGHT_BYTES


def test_modules_go_to_the_stages_that_the_job_and_the_script_name():
    outcome = train(2, "--stage", "blocks.1", 1, options=("--set", "modules.blocks.0.stage=0"))
    assert "0 on rank 0: words to blocks.0.down" in outcome.out
    assert "1 on rank 1: blocks.1.norm to head" in outcome.out


def test_stages_against_the_flow_are_refused_with_their_keys():
    outcome = launch("--nodes", 2, "--set", "modules={blocks.1: {stage: 1}, blocks.4: {stage: 0}}", MODEL)
    assert outcome.code == 1
    assert """modules."blocks.4".stage puts 'blocks.4.norm' on stage 0, but it runs after 'blocks.1""" in outcome.err


def test_a_pinned_tensor_lies_as_it_was_told():
    assert re.search(r"pin +ranks 0-1 +S\(2:24\) -> f64\[17,3,24\] S\(2:24\)", train(2, "--pin").out)


def test_a_job_with_a_cluster_file_measures_nothing_and_follows_its_rates(script, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    text = CLUSTER.read_text()

    def steps_flops(old, new):
        cluster = script(text.replace(old, new), "cluster.yaml")
        report = launch("--cluster", cluster, "--nodes", 2, MODEL).succeeded().report
        return max(rank["flops"] for rank in report["ranks"])

    assert steps_flops("matmul_flops: 7e10", "matmul_flops: 1e6") < 0.6 * steps_flops("25e-6", "0.1")
    assert not list(tmp_path.rglob("cluster-*.yaml"))


UNEVEN = """
import meshwright as mw, torch
def train(device):
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(layer for _ in range(6) for layer in (torch.nn.Linear(256, 256), torch.nn.Tanh())))
    optimizer = torch.optim.Adam(model.double().to(device).parameters())
    for _ in range(4):
        optimizer.zero_grad()
        model(torch.randn(600, 256).double().to(device)).square().mean().backward()
        optimizer.step()
    plan = mw.last_plan()
    return model(torch.ones(7, 256).double().to(device)).cpu(), plan
(got, plan), (expected, _) = train("mesh"), train("cpu")
print((got - expected).abs().max().item(), plan, sep="\\n")
"""


def test_stages_of_unequal_size_use_every_rank(script, tmp_path):
    """Seven ranks are too many stages for six layers, and their link is too slow for one."""
    slow = slow_cluster(tmp_path, 2e8)
    outcome = launch("--cluster", slow, "--devices-per-node", 7, script(UNEVEN)).succeeded()
    assert float(outcome.out.splitlines()[0]) < 1e-10
    assert re.search(r"layout +pipeline \d x \w+ \d or \d", outcome.out), outcome.out
    assert all(rank["flops"] > 0 for rank in outcome.report["ranks"])


UNTIL_DIVIDED = """
import copy, meshwright as mw, time, torch
model = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(3))).double().cuda()
twin = copy.deepcopy(model).cpu()
batch, steps, deadline = torch.randn(1024, 512).double(), 0, time.monotonic() + 60
def step(model, batch):
    model.zero_grad()
    model(batch).square().mean().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
while time.monotonic() < deadline and (steps < 3 or "one device" in str(mw.last_plan()).splitlines()[1]):
    step(model, batch.cuda())
    steps += 1
for _ in range(steps):
    step(twin, batch)
print((model[0].weight.cpu() - twin[0].weight).abs().max().item())
"""


def test_real_steps_correct_wrong_rates_and_bring_a_better_plan(script, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    options = "--nodes", 2, "--set", "recovery.timeout=1s"
    launch(*options, script(COMPARED_TRAINING), measures=True).succeeded()
    (measured,) = (tmp_path / "cache").rglob("cluster-*.yaml")
    rates, links = measured.read_text().split("within_node")
    rates = re.sub(r"^(  \w+): (\S+)", lambda rate: f"{rate[1]}: {float(rate[2]) * 1000}", rates, flags=re.M)
    measured.write_text(f"{rates}within_node{links}")

    outcome = launch(*options, script(UNTIL_DIVIDED), measures=True).succeeded()
    assert float(outcome.out) < 1e-10
    assert "slower than forecast, so their rates are corrected" in outcome.err
    assert "the step gets a new plan" in outcome.err
    assert all(rank["flops"] > 0 for rank in outcome.report["ranks"])
    assert not measured.exists()
