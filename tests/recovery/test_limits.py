"""What is no failure, what cannot be recovered from, and what recovery may cost."""

import os
import re
import signal
import time

import pytest
from faults import TRAINEE, assert_as_undisturbed, settings, wedge, workers_of
from gpu.host_gpu import PROGRAMS, host_gpus
from jobs import descendants, launch, slow_cluster
from watching import eventually, watched

IMPATIENT = settings(recovery__timeout="2s", recovery__stall_timeout="1s")

PAUSING = """
import sys, torch
total = torch.ones(6, 4, device="mesh") @ torch.ones(4, 4, device="mesh")
print(total.sum().item(), flush=True)
sys.stdin.read()
print((total * 2).sum().item())
"""


def test_a_pause_in_the_script_or_of_the_whole_launcher_is_no_failure(script):
    with watched("--nodes", 2, *IMPATIENT, script(PAUSING), start_new_session=True) as job:
        job.await_text(job.out, "96.0")
        time.sleep(2.5)
        os.killpg(job.pid, signal.SIGSTOP)
        time.sleep(2.5)
        os.killpg(job.pid, signal.SIGCONT)
        outcome = job.finish().succeeded()
    assert (outcome.out.split(), outcome.report["recoveries"]) == (["96.0", "192.0"], [])


def test_a_job_recovers_while_its_script_is_busy_and_gives_up_without_progress(script):
    with watched("--nodes", 2, *settings(recovery__max_restarts=2), script(PAUSING)) as job:
        job.await_text(job.out, "96.0")
        for said in "recovered in", "recovered in", "2 times in a row without getting further":
            start = len(job.err.text)
            workers_of(job)[0].kill()
            job.await_text(job.err, said, start)
        outcome = job.finish()
    assert (outcome.code, outcome.out, len(outcome.report["recoveries"])) == (1, "96.0\n", 2)


def test_a_stall_gives_each_ranks_instruction_and_names_the_one_that_has_not_arrived(tmp_path):
    options = "--nodes", 2, *settings(parallel__data=2, recovery__stall_timeout="2s", recovery__max_restarts=0)
    with watched(*options, TRAINEE, tmp_path / "result.pt") as job:
        job.await_text(job.out, "step 8")
        victim = workers_of(job)[1]
        rank = int(victim.environ()["MESHWRIGHT_WORKER_RANK"])
        assert wedge(victim)
        job.await_text(job.err, rf"no rank has made progress for 2 s, and rank {rank} on \S+ has not arrived")
        outcome = job.finish()
    assert outcome.code == 1
    assert re.search(rf"\n  rank {rank} on \S+ (is stuck in|has not taken|handles)", outcome.err)
    assert re.search(rf"\n  rank {1 - rank} on \S+ (waits in .*(instruction \d+ of|last)|has done all)", outcome.err)


ROUTING = """
import sys, meshwright, torch
table = torch.nn.Embedding(1_000_000, 1, sparse=True).double().to("mesh")
top = torch.nn.Linear(1, 512).double().to("mesh")
optimizer = torch.optim.SGD([table.weight, *top.parameters()], 0.1)
def step():
    optimizer.zero_grad()
    rows = table(torch.randint(30, (1 << 16,)).mul(7919).to("mesh"))
    top(rows).tanh().sum().backward()
    optimizer.step()
    torch.accelerator.synchronize()
for _ in range(3):
    step()
print(meshwright.last_plan().summary, "ready", flush=True)
sys.stdin.read()
step()
"""


def test_waiting_for_routed_rows_is_no_progress(script, tmp_path):
    keys = settings(parallel__data=3, parallel__zero=3, recovery__stall_timeout="2s", recovery__max_restarts=0)
    with watched("--cluster", slow_cluster(tmp_path, 1e7), "--devices-per-node", 3, *keys, script(ROUTING)) as job:
        job.await_text(job.out, "ready")
        assert "ids are routed" in job.out.text
        victim = workers_of(job)[1]
        rank = int(victim.environ()["MESHWRIGHT_WORKER_RANK"])
        assert wedge(victim)
        outcome = job.finish()
    assert re.search(rf"no rank has made progress for 2 s, and rank {rank} on \S+ has not arrived", outcome.err)
    assert re.search(r"waits in aten::embedding", outcome.err)


REDUCING = """
import sys, meshwright as mw, torch
rows = mw.pin(torch.eye(8).cuda(), mw.Split(0))
def step():
    whole = mw.pin(mw.pin(rows + 1e-3, mw.Split(0)), mw.Broadcast())
    print(torch.linalg.inv(whole).sum().item(), flush=True)
for _ in range(3):
    step()
print("ready", flush=True)
sys.stdin.read()
step()
"""


@pytest.mark.skipif(not (PROGRAMS / "host_gpu").exists(), reason="PyTorch has no CUDA")
def test_an_op_that_waits_for_its_gpu_is_no_progress(script):
    keys = settings(recovery__stall_timeout="5s", recovery__max_restarts=0)
    with watched(*keys, script(REDUCING), measures=True, env=os.environ | host_gpus("H100,H100")) as job:
        job.await_text(job.out, "ready")
        victim = workers_of(job)[1]
        rank = int(victim.environ()["MESHWRIGHT_WORKER_RANK"])
        assert wedge(victim)
        outcome = job.finish()
    assert re.search(rf"no rank has made progress for 5 s, and rank {rank} on \S+ has not arrived", outcome.err)
    assert re.search(rf"\n  rank {1 - rank} on \S+ waits in aten::", outcome.err)


def test_one_op_may_take_longer_than_the_stall_timeout(script):
    text = "import torch; print(torch.linalg.eigvals(torch.randn(2200, 2200).double().to('mesh')).abs().max().item())"
    outcome = launch(*IMPATIENT, *settings(cluster__threads_per_device=1), script(text)).succeeded()
    assert outcome.report["recoveries"] == []
    assert float(outcome.out) == pytest.approx(2200**0.5, rel=0.1)


def test_the_journal_is_bounded_and_old_snapshots_go(tmp_path):
    keys = settings(recovery__journal_limit="1MiB", recovery__snapshot_every="1h", cluster__state_dir=tmp_path / "s")
    options = "--nodes", 1, "--devices-per-node", 2, *settings(parallel__data=2, parallel__zero=0)
    with watched(*options, *keys, TRAINEE, tmp_path / "result.pt") as job:
        job.await_text(job.out, "step 100")
        assert 0 < len({file.name.split("-")[0] for file in tmp_path.glob("s/*/*/*")}) <= 2
        workers_of(job)[1].kill()
        job.await_text(job.err, "recovered in")
        snapshots = job.finish().succeeded().report["snapshots"]
    assert snapshots["count"] >= 3
    assert snapshots["most_journal_bytes"] < 1.1 * 2**20
    assert list(tmp_path.glob("s/*")) == []
    assert_as_undisturbed(tmp_path / "result.pt", options, exactly=True)


SPILLING = """
import sys, torch
total, expected = torch.zeros(1 << 20, device="mesh"), torch.zeros(1 << 20)
for _ in range(12):
    batch = torch.randn(1 << 20)
    total += batch.to("mesh")
    expected += batch
    torch.mesh.synchronize()
print("sent", flush=True)
sys.stdin.read()
print(torch.equal(total.cpu(), expected))
"""


def test_inputs_that_were_spilled_to_disk_are_replayed_on_the_node_that_is_left(script):
    with watched("--nodes", 2, *settings(recovery__snapshot_every="1h"), script(SPILLING)) as job:
        job.await_text(job.out, "sent")
        files = [link for each in descendants(job) for link in links_of(each) if "meshwright-journal" in link]
        assert len(files) == 1
        descendants(job, "meshwrightd")[0].kill()
        job.await_text(job.err, "recovered in .* on 1 rank")
        assert job.finish().succeeded().out == "sent\nTrue\n"


def links_of(process):
    return [os.readlink(entry) for entry in os.scandir(f"/proc/{process.pid}/fd")]


# A sum over the batch is 1 when two ranks each add their half first, and 0 when one adds it all in order.
FRAGILE_SHAPE = """
import sys, torch
rows = torch.tensor([1.0, 0, 2.0**100, -2.0**100], dtype=torch.double)[:, None].repeat(1, 64).to("mesh")
weight = torch.nn.Parameter(torch.ones(64, 64, dtype=torch.double, device="mesh"))
print(len((rows @ weight).sum(0).nonzero()), flush=True)
sys.stdin.read()
print(weight.sum().item())
"""


def test_a_replay_that_changes_a_shape_fails_and_says_so(script):
    with watched("--nodes", 2, *settings(parallel__data=2), script(FRAGILE_SHAPE)) as job:
        job.await_text(job.out, "64")
        descendants(job, "meshwrightd")[1].kill()
        job.await_text(job.err, "the replay changed a shape that the script has already seen")
        outcome = job.finish()
    assert (outcome.code, outcome.out) == (1, "64\n")


def test_snapshots_that_cannot_be_written_do_not_stop_the_training(tmp_path):
    keys = settings(recovery__snapshot_every="100ms", cluster__state_dir=tmp_path / "s")
    with watched(*keys, TRAINEE, tmp_path / "result.pt") as job:
        (folder,) = eventually(lambda: [path for path in tmp_path.glob("s/*/*") if path.is_dir()])
        folder.rmdir()
        job.await_text(job.err, "the snapshot of rank 0 .* failed: cannot open")
        workers_of(job)[0].kill()
        job.await_text(job.err, "recovered in")
        assert job.finish().succeeded().report["snapshots"]["count"] == 0


def test_the_scripts_own_exception_is_not_retried(script):
    outcome = launch(script("import torch; print(torch.ones(2, device='mesh').sum().item()); raise KeyError('mine')"))
    assert (outcome.code, outcome.out, outcome.report["recoveries"]) == (1, "2.0\n", [])
