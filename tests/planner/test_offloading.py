"""`memory.offload`, on real workers."""

import functools
import json
import os
import re
from pathlib import Path

import pytest
from jobs import ENDLESS_TRAINING, ROOT, descendants, launch, running, survivors

MODELS = Path(__file__).with_name("offloaded_models.py")
MIB = 1 << 20


def train(name, settings="", *more, ranks=1, **options):
    words = [word for each in settings.split() for word in ("--set", each)]
    return launch("--devices-per-node", ranks, *words, MODELS, name, *more, **options)


@functools.cache
def in_memory(name):
    return json.loads(train(name).succeeded().out)


def assert_trains_within(outcome, name, limit):
    assert json.loads(outcome.succeeded().out) == pytest.approx(in_memory(name), rel=1e-5)
    for rank in outcome.report["ranks"]:
        assert rank["peak_bytes"] <= limit
        assert rank["disk_bytes"] > (limit if name == "layers" else 0)
        assert rank["host_bytes"] == 0


@pytest.mark.quick
def test_a_refusal_says_that_offloading_would_fit_and_it_does():
    refused = train("layers", "memory.limit=12MiB")
    assert refused.code != 0
    assert re.search(r"With memory.offload=auto it would fit here, at a forecast \S+ m?s", refused.err)
    assert_trains_within(train("layers", "memory.limit=12MiB memory.offload=auto"), "layers", 12 * MIB)


@pytest.mark.parametrize("pins", ["parallel.data=2", "parallel.tensor=2", "parallel.pipeline=2"])
def test_offloading_joins_every_layout(pins):
    outcome = train("layers", f"memory.limit=10MiB memory.offload=auto {pins}", ranks=2)
    assert_trains_within(outcome, "layers", 10 * MIB)


def test_no_more_is_offloaded_than_the_limit_calls_for():
    def offloaded(limit):
        outcome = train("layers", f"memory.limit={limit}MiB memory.offload=auto").succeeded()
        return outcome.report["ranks"][0]["disk_bytes"]

    assert 0 == offloaded(128) < offloaded(44) < 24 * MIB


def test_the_smallest_limit_that_a_refusal_names_works():
    refused = train("layers", "memory.limit=1MiB memory.offload=auto")
    limit = int(re.search(r"smallest limit that would work is (\d+)KiB", refused.err)[1]) << 10
    assert limit < 4 * MIB
    assert_trains_within(train("layers", f"memory.limit={limit}B memory.offload=auto"), "layers", limit)


@pytest.mark.parametrize(("name", "ranks", "limit"), [("table", 1, 16), ("table", 2, 12), ("uploaded_table", 2, 12)])
def test_a_table_that_is_larger_than_the_devices_trains_behind_a_cache(name, ranks, limit):
    outcome = train(name, f"memory.limit={limit}MiB memory.offload=auto", ranks=ranks)
    assert_trains_within(outcome, name, limit * MIB)
    assert "2 tables behind caches" in outcome.err
    assert all(0.4 < rank["cache_hit_rate"] < 0.8 for rank in outcome.report["ranks"])


def test_a_batch_may_touch_more_rows_than_the_cache_holds():
    outcome = train("same_wide_batch", "memory.limit=24MiB memory.offload=auto")
    assert_trains_within(outcome, "same_wide_batch", 24 * MIB)
    # A cache that held the batch would miss only in the first of the eight steps.
    assert outcome.report["ranks"][0]["cache_hit_rate"] < 0.5


@pytest.mark.parametrize("name", ["layers", "table"])
def test_a_checkpoint_covers_what_is_offloaded(name, tmp_path):
    figures = [
        json.loads(train(name, settings, tmp_path / folder, ranks=2).succeeded().out)
        for folder, settings in (("a", ""), ("b", "memory.limit=12MiB memory.offload=auto"))
    ]
    assert figures[1] == pytest.approx(figures[0], rel=1e-5)


@pytest.mark.parametrize("name", ["table", "uploaded_table"])
def test_a_snapshot_has_only_the_rows_that_have_changed(name):
    settings = "memory.limit=12MiB memory.offload=auto recovery.snapshot_every=1ms"
    snapshots = train(name, settings, ranks=2).succeeded().report["snapshots"]
    assert snapshots["count"] > 1
    assert MIB / 2 < snapshots["bytes"] < 8 * MIB  # Of 98.


TERABYTE = """
import sys, time, psutil, torch
torch.manual_seed(0)
torch.sparse.check_sparse_tensor_invariants.disable()
table = torch.nn.Embedding(1 << 32, 64, sparse=True, device="mesh")
torch.nn.init.uniform_(table.weight, -1, 1)
optimizer = torch.optim.Adagrad(table.parameters(), 0.1, initial_accumulator_value=1)
used = torch.randint(1 << 32, (30_000,)).unique()
small = torch.nn.Embedding.from_pretrained(table(used.to("mesh")).detach().cpu(), freeze=False, sparse=True)
assert abs(small.weight.std().item() - 3**-0.5) < 0.01
twin = torch.optim.Adagrad(small.parameters(), 0.1, initial_accumulator_value=1)
for step in range(24):
    chosen = torch.randint(len(used), (2048,))
    for model, own, ids in (table, optimizer, used[chosen].to("mesh")), (small, twin, chosen):
        own.zero_grad()
        model(ids).square().sum().backward()
        own.step()
    if step == 16:
        torch.accelerator.synchronize()
        time.sleep(0.5)
        launcher = psutil.Process().parent().parent()
        next(each for each in launcher.children(recursive=True) if each.name().startswith(sys.argv[1])).kill()
torch.testing.assert_close(table(used.to("mesh")).cpu(), small.weight)
"""


@pytest.mark.parametrize(("victim", "ranks"), [("meshwright-work", 3), ("meshwrightd", 2)])
def test_a_terabyte_table_has_only_the_rows_in_use_also_after_a_failure(script, victim, ranks):
    settings = "memory.limit=48MiB", "memory.offload=auto", "recovery.snapshot_every=1ms"
    words = "--nodes", 3, "--devices-per-node", 1, *(f"--set={each}" for each in settings)
    report = launch(*words, script(TERABYTE), victim).succeeded().report
    assert (len(report["recoveries"]), len(report["ranks"])) == (1, ranks)
    assert MIB < report["snapshots"]["bytes"] < 32 * MIB
    assert all(0 < rank["disk_bytes"] < 32 * MIB for rank in report["ranks"])


HOARD = """
import torch
torch.manual_seed(0)
values = [torch.randn(512, 1024) for _ in range(20)]
held = []
for value in values:
    held.append(value.to("mesh").neg())
    torch.accelerator.synchronize()
assert all(a.neg().cpu().equal(b) and a.cpu().equal(-b) for a, b in zip(held, values, strict=True))
"""


def test_what_the_script_only_holds_makes_way(script):
    report = launch("--devices-per-node", 1, "--set=memory.limit=12MiB", "--set=memory.offload=auto", script(HOARD))
    rank = report.succeeded().report["ranks"][0]
    assert rank["peak_bytes"] <= 12 * MIB < rank["disk_bytes"]


@pytest.mark.parametrize(
    ("ranks", "settings", "tests"),
    [
        (2, "memory.offload=always", "sparse_gradients training"),
        (3, "memory.offload=always parallel.random_plan=2", "random_graphs sparse_gradients"),
        (4, "memory.offload=auto parallel.random_plan=3", "random_graphs convolution"),
    ],
)
def test_the_device_behaves_as_the_cpu_does(ranks, settings, tests):
    files = [ROOT / "tests" / "on_device" / f"test_{name}.py" for name in tests.split()]
    words = "--devices-per-node", ranks, *(f"--set={each}" for each in settings.split())
    report = (
        launch(*words, "-m", "pytest", "-qx", "--tb=short", "-p", "no:cacheprovider", *files, cwd=ROOT)
        .succeeded()
        .report
    )
    assert all(rank["disk_bytes"] > 0 for rank in report["ranks"])


def test_the_file_is_private_and_has_no_name_to_outlive_the_job(script):
    with running("--set=memory.offload=always", script(ENDLESS_TRAINING)) as launcher:
        (worker,) = descendants(launcher, "meshwright-worker")
        (file,) = (each for each in Path(f"/proc/{worker.pid}/fd").iterdir() if "offloaded" in os.readlink(each))
        facts = file.stat()
        assert (facts.st_nlink, facts.st_mode & 0o777) == (0, 0o600)
        assert facts.st_size > 0
    assert survivors([worker]) == []


def test_a_full_disk_names_the_node_and_the_bytes(tmp_path):
    mount = 'mount -t tmpfs -o size=24m tmpfs "$0" && TMPDIR="$0" exec "$@"'
    prefix = "unshare", "--mount", "sh", "-c", mount, tmp_path
    outcome = train("layers", "memory.limit=12MiB memory.offload=auto recovery.max_restarts=0", prefix=prefix)
    assert outcome.code != 0
    assert re.search(r"rank 0 on 127.0.0.1:\d+: its disk has no room to offload \d+ more bytes", outcome.err)
