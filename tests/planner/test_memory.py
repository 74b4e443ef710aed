"""`memory.limit` and recomputation, on real workers."""

import json
import re

import pytest
from jobs import launch

MIB = 1 << 20

# Weights of 16 MiB, and 40 MiB of saved activations. It prints its losses, and the sum of its last weights.
MODEL = """
import json, sys, torch, meshwright as mw
from torch import nn

torch.manual_seed(0)
def block():
    norm = nn.BatchNorm1d(1024) if "batch_norm" in sys.argv else nn.LayerNorm(1024)
    return nn.Sequential(nn.Linear(256, 1024), norm, nn.GELU(), nn.Dropout(0.2), nn.Linear(1024, 256))
model = nn.Sequential(*(block() for _ in range(8))).to("mesh")
if "option" in sys.argv:
    mw.options(model[2]).recompute = True
optimizer = torch.optim.AdamW(model.parameters(), eps=1e-3)
if "sgd" in sys.argv:
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
losses, hoard = [], []
for step in range(5):
    optimizer.zero_grad()
    loss = model(torch.randn(384, 256).to("mesh")).square().mean()
    if "read" in sys.argv:
        loss.item()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    losses.append(loss.item())
    if "hoard" in sys.argv:
        hoard.append(torch.randn(1024, 1024, device="mesh").sin())
        hoard[-1][0, 0].item()
print(json.dumps(losses + [value.cpu().double().abs().sum().item() for value in model.state_dict().values()]))
"""


@pytest.fixture
def train(script):
    def run(*args, nodes=2, **settings):
        options = [word for key, value in settings.items() for word in ("--set", f"{key.replace('__', '.')}={value}")]
        return launch("--nodes", nodes, *options, script(MODEL), *args)

    return run


def peak(outcome):
    return max(rank["peak_bytes"] for rank in outcome.succeeded().report["ranks"])


def recomputed(outcome):
    return max(plan["recomputed_ops"] for plan in outcome.succeeded().report["plans"])


def assert_same_training(outcome, expected):
    assert json.loads(outcome.succeeded().out) == pytest.approx(json.loads(expected.succeeded().out), rel=1e-4)


def smallest_limit(outcome):
    assert outcome.code != 0
    return int(re.search(r"smallest limit that would work is (\d+)KiB", outcome.err)[1]) << 10


# After a read, moving the forward pass's values into a pipeline's stages can be the peak.
@pytest.mark.parametrize(
    ("variant", "pins"),
    [("adam", {}), ("read", {}), ("read", {"parallel__pipeline": 2})],
    ids=["adam", "read", "stages"],
)
def test_a_limit_holds_is_predicted_and_changes_no_result(train, variant, pins):
    free = train(variant, **pins)
    limit = int(0.85 * peak(free))
    limited = train(variant, memory__limit=f"{limit}B", **pins)
    assert_same_training(limited, free)
    assert peak(limited) <= limit
    assert max(rank["reserved_bytes"] for rank in limited.report["ranks"]) <= limit + 4 * MIB
    assert max(plan["predicted_peak_bytes"] for plan in limited.report["plans"]) == pytest.approx(
        peak(limited), rel=0.02
    )


def test_a_refusal_comes_before_any_work_and_names_a_limit_and_a_cluster_that_do(train):
    variant = "sgd"  # Its first momentum is a mere copy of the gradient, and must count all the same.
    refused = train(variant, memory__limit="24MiB")
    assert all(rank["flops"] == 0 for rank in refused.report["ranks"])
    for words in ("weights", "optimizer state", "gradients", "*.0"):
        assert words in refused.err
    limit = smallest_limit(refused)
    assert peak(train(variant, memory__limit=f"{limit}B")) <= limit
    assert train(variant, memory__limit=f"{int(0.9 * limit)}B").code != 0
    devices = int(re.search(r"(\d+) devices would do", refused.err)[1])
    assert peak(train(variant, nodes=devices, memory__limit="24MiB")) <= 24 * MIB


def test_what_the_script_holds_outside_the_step_counts(train):
    limit = peak(train(nodes=1)) + MIB
    hoarding = train("hoard", nodes=1, memory__limit=f"{limit}B")
    assert peak(hoarding) <= limit
    assert recomputed(hoarding) > 0 or any(plan["micro_batches"] > 1 for plan in hoarding.report["plans"])


def test_recomputation_replays_dropout_and_advances_batch_norm_once(train):
    kept = train("batch_norm", parallel__data=2)
    always = train("batch_norm", parallel__data=2, memory__recompute="always")
    assert_same_training(always, kept)
    assert recomputed(kept) == 0 < recomputed(always)
    assert peak(always) < 0.9 * peak(kept)


def test_a_module_is_recomputed_by_its_option_or_its_glob_whatever_the_job_says(train):
    one = recomputed(train("option", nodes=1, memory__recompute="never"))
    three = recomputed(train(nodes=1, modules="{'[1-3]': {recompute: true}}"))
    assert 0 < one < three
    assert recomputed(train(nodes=1, memory__recompute="always", modules="{'[1-7]': {recompute: false}}")) < three


def test_a_frozen_weights_16_bit_copy_is_kept_until_the_weight_changes(script):
    text = """
import torch, meshwright as mw
torch.manual_seed(0)
layer = torch.nn.Linear(32, 32).requires_grad_(False).to("mesh")
for step in range(8):
    x = torch.randn(16, 32)
    with torch.autocast("mesh", torch.bfloat16):
        found = layer(x.to("mesh")).cpu()
    casts = [line for line in mw.last_plan().details.splitlines() if "cast" in line and "-> bf16[32,32]" in line]
    expected = torch.nn.functional.linear(x.bfloat16(), *(each.cpu().bfloat16() for each in layer.parameters()))
    torch.testing.assert_close(found, expected, atol=0.02, rtol=0.02)
    if step == 2:
        layer.weight.mul_(2)
    if step == 4:
        held = layer.weight.bfloat16()
        torch.accelerator.synchronize()
        held.zero_()
    torch.accelerator.synchronize()
assert not casts, casts
"""
    launch(script(text)).succeeded()


def test_carried_16_bit_weights_train_as_fresh_casts_do(script):
    text = """
import torch, meshwright as mw
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Linear(32, 8)).to("mesh")
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(6):
    optimizer.zero_grad()
    with torch.autocast("mesh", torch.bfloat16):
        loss = model(torch.randn(16, 32).to("mesh")).float().square().mean()
    loss.backward()
    optimizer.step()
    print(loss.item())
    if step == 3:
        model[0].weight.data.mul_(2)
        torch.accelerator.synchronize()
lines = mw.last_plan().details.splitlines()
print(sum("cast" in line and "bf16[32,32]" in line and "(fused)" in line for line in lines))
"""
    fused, plain = (
        launch("--set", f"kernels.tuned={flag}", script(text)).succeeded().out.split() for flag in ("true", "false")
    )
    assert (fused.pop(), plain.pop()) == ("1", "0")
    assert list(map(float, fused)) == pytest.approx(list(map(float, plain)), rel=1e-5)


def test_plans_of_many_shapes_share_one_arena(script):
    text = """
import sys, torch
from torch import nn
model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(6))).to("mesh")
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for rows in map(int, sys.argv[2:]):
    optimizer.zero_grad()
    order = 2 + 1 / rows if sys.argv[1] == "apart" else 2  # It is part of the graph.
    model(torch.randn(rows, 64, device="mesh")).sum(0).norm(order).backward()
    optimizer.step()
"""
    one, many, ranged = (
        launch(script(text), kind, *rows).succeeded().report["ranks"][0]["reserved_bytes"]
        for kind, rows in (
            ("apart", [32000] * 2),
            ("apart", range(20000, 32001, 2000)),
            ("alike", range(20000, 32001, 2000)),
        )
    )
    assert many <= one + 2 * MIB
    assert ranged <= 2 * one  # Its one plan has room for larger sizes.


def test_no_optimizer_makes_a_temporary_of_a_weights_size(script):
    text = """
import torch
from torch import optim
for make in (
    lambda weights: optim.SGD(weights, 0.1, momentum=0.9, nesterov=True, weight_decay=0.1),
    lambda weights: optim.Adam(weights, amsgrad=True, weight_decay=0.1),
    lambda weights: optim.RMSprop(weights, centered=True, momentum=0.5),
    optim.AdamW, optim.Adadelta, optim.Adagrad, optim.Adamax, optim.NAdam, optim.RAdam, optim.Rprop, optim.ASGD,
):
    weights = [torch.nn.Parameter(torch.randn(256, 256, device="mesh")) for _ in range(40)]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    optimizer = make(weights)
    for _ in range(4):
        optimizer.step()
"""
    steady = [
        plan for plan in launch(script(text)).succeeded().report["plans"] if plan["runs"] > 1 and plan["ops"] > 40
    ]
    assert len(steady) >= 11
    assert [plan["arena_bytes"] for plan in steady if plan["arena_bytes"] >= 256 * 256 * 4] == []
