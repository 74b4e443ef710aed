"""Mixtures of experts, rows divided by position, laps and chunks, on real workers."""

import re
from pathlib import Path

import pytest
from jobs import launch

MODELS = Path(__file__).with_name("modern_models.py")


def train(ranks, settings, names):
    words = [word for each in settings.split() for word in ("--set", each)]
    outcome = launch("--devices-per-node", ranks, *words, MODELS, *names.split()).succeeded()
    distances = re.findall(r"^off by (\S+) for (\w+)", outcome.out, re.M)
    assert [name for distance, name in distances if float(distance) < 1e-5] == names.split(), distances
    return outcome


def layouts(outcome):
    return re.findall(r"^  layout +(.*)", outcome.out, re.M)


def shares(outcome, key):
    return [rank[key] / sum(each[key] for each in outcome.report["ranks"]) for rank in outcome.report["ranks"]]


@pytest.mark.quick
def test_rows_reach_their_experts_however_few_or_sought_after_those_are():
    outcome = train(3, "parallel.expert=3", "experts two_experts one_sided_router rows")
    assert layouts(outcome) == ["expert 3"] * 4
    assert " searchsorted" not in outcome.out
    assert "rows        8 in all, 3 on a device" in outcome.out
    assert outcome.err.count("parallel.expert is relaxed") == 1


def test_a_router_that_picks_one_expert_stays_inside_the_predicted_memory():
    outcome = train(4, "parallel.expert=4 memory.limit=64MiB", "one_sided_router")
    predicted = max(plan["predicted_peak_bytes"] for plan in outcome.report["plans"])
    assert max(rank["peak_bytes"] for rank in outcome.report["ranks"]) <= predicted
    assert max(shares(outcome, "flops")) > 0.5


def test_the_search_divides_many_experts_by_itself():
    outcome = train(4, "parallel.data=4", "many_experts")
    assert layouts(outcome) == ["expert 4"]
    assert max(shares(outcome, "flops")) < 0.35


def test_micro_batches_pass_through_experts():
    outcome = train(4, "parallel.pipeline=2 parallel.micro_batches=2 parallel.expert=2", "experts")
    assert layouts(outcome)[0].startswith("pipeline 2 x expert 2, 2 micro-batches")
    assert outcome.err == ""


def test_experts_are_right_when_a_read_keeps_their_sort():
    assert " searchsorted" in train(2, "parallel.expert=2", "experts_read_early").out


@pytest.mark.parametrize("seed", [1, 2])
def test_random_plans_of_experts_and_long_rows_are_right(seed):
    train(4, f"parallel.random_plan={seed}", "experts two_experts long_row prime_row")


def test_positions_are_divided_under_every_kind_of_mask():
    outcome = train(3, "parallel.context=3", "long_row prime_row short_row padded packed")
    assert layouts(outcome) == ["context 3"] * 5
    assert max(shares(outcome, "flops")) < 0.4
    assert outcome.err == ""


def test_a_causal_row_is_dealt_out_in_blocks():
    outcome = train(2, "parallel.context=2", "longer_row")
    assert re.search(r"attention .* S\(2:16x128\)", outcome.out)


def test_a_large_vocabulary_fits_in_chunks():
    outcome = train(1, "memory.limit=32MiB", "vocabulary")  # Its logits take 39 MiB.
    assert re.fullmatch(r"one device, \d+ chunks", layouts(outcome)[0])
    assert outcome.report["ranks"][0]["peak_bytes"] < 32 << 20


@pytest.mark.parametrize(("ranks", "pins"), [(1, ""), (2, "parallel.context=2"), (2, "parallel.tensor=2")])
def test_mlps_fit_in_chunks(ranks, pins):
    limit = 12 // ranks  # The backward pass of a whole MLP holds five values of 4 MiB.
    outcome = train(ranks, f"memory.limit={limit}MiB {pins}", "wide_mlps")
    assert re.search(r"chunks +\d+ for each MLP", outcome.out)
    assert max(rank["peak_bytes"] for rank in outcome.report["ranks"]) < limit << 20


def test_mlps_and_a_vocabulary_each_have_their_own_loop():
    outcome = train(1, "memory.limit=12MiB", "wide_mlps_and_vocabulary")
    assert re.search(r"one device, (\d+) chunks.*chunks +\1 for each MLP", outcome.out, re.S)


@pytest.mark.parametrize(("stages", "micro_batches"), [(2, 4), (3, 5)])
def test_interleaved_stages_share_the_work_and_move_only_the_tokens(stages, micro_batches):
    pins = f"parallel.pipeline={stages} parallel.micro_batches={micro_batches} parallel.schedule=interleaved"
    outcome = train(stages, pins, "rows")
    assert f"{micro_batches} micro-batches, interleaved in" in layouts(outcome)[0]
    assert max(shares(outcome, "flops")) < 1.3 / stages
    assert (outcome.report["moves"], outcome.err) == (3, "")  # The model reads from each step's batch first.


def test_a_job_that_one_device_runs_fastest_leaves_the_others_idle(script):
    text = """
import torch
model = torch.nn.Linear(16, 16).cuda()
for rows in 1, 200_000:
    print(model(torch.ones(rows, 16, device="cuda")).sum().item())
    print(__import__("meshwright").last_plan().summary)
"""
    small, large = layouts(launch("--nodes", 2, script(text)).succeeded())
    assert small == "one device"
    assert large.endswith(" 2")
