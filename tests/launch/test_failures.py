import json
import os
import signal
import socket
import subprocess
from pathlib import Path

import pytest
from jobs import ENDLESS_TRAINING, descendants, launch, running, survivors

NO_RECOVERY = "--set", "recovery.max_restarts=0"
LOOKUP = """
import torch
table = torch.nn.Embedding(10, 4).to("mesh")
for last in (9, 9):
    table(torch.tensor([0, 1, 2, last]).to("mesh")).sum().item()
total = table(torch.tensor([0, 1, 2, 10]).to("mesh")).sum()
"""


@pytest.mark.parametrize(
    ("ending", "options"),
    [("total.item()", ()), ("", ()), ("try: total.item()\nexcept RuntimeError: pass", NO_RECOVERY)],
)
def test_an_error_on_a_worker_that_is_not_survived_names_the_op_and_its_line(script, ending, options):
    path = script(LOOKUP + ending)
    outcome = launch(*options, "--nodes", 2, "--set", "parallel.random_plan=1", path)
    assert outcome.code == 1
    assert "aten::embedding failed: index out of range" in outcome.err
    assert f"recorded at {path}:5" in outcome.err
    assert (len(outcome.report["ranks"]), outcome.report["recoveries"]) == (2, [])


def test_a_script_that_has_met_its_jobs_failure_or_is_being_debugged_is_not_stopped(script):
    start = "import pdb, sys, torch\nx = torch.ones(2, device='mesh') + 1\nprint(x.sum().item(), flush=True)\n"
    catching = script(start + "try:\n  while True: (x + 1).sum().item()\nexcept RuntimeError: sys.stdin.read()", "a.py")
    debugged = script(start + "pdb.set_trace()\npass", "b.py")
    with (
        running(*NO_RECOVERY, catching, stdin=subprocess.PIPE) as first,
        running(*NO_RECOVERY, debugged, stdin=subprocess.PIPE) as second,
    ):
        for launcher in first, second:
            descendants(launcher, "meshwright-worker")[0].kill()
        with pytest.raises(subprocess.TimeoutExpired):
            first.wait(12)
        assert second.poll() is None
        for launcher in first, second:
            assert "stopping the script" not in launcher.communicate("continue\n", timeout=60)[1]
            assert launcher.returncode == 1


def test_a_shape_error_is_raised_at_the_scripts_line(script):
    path = script("import torch\nx = torch.ones(2, 3, device='mesh')\ny = x @ x\nprint('went on')")
    outcome = launch(path)
    assert (outcome.code, outcome.out) == (1, "")
    assert f'File "{path}", line 3' in outcome.err


@pytest.mark.parametrize(
    "text", [ENDLESS_TRAINING, "import time; print(flush=True); time.sleep(600)"], ids=["training", "asleep"]
)
def test_a_dead_worker_is_named_and_ends_the_job(script, tmp_path, text):
    report = tmp_path / "report.json"
    with running(*NO_RECOVERY, "--nodes", 2, "--set", "parallel.data=2", "--report", report, script(text)) as launcher:
        processes, victim = descendants(launcher), descendants(launcher, "meshwright-worker")[-1]
        victim.kill()
        _, errors = launcher.communicate(timeout=60)
    assert launcher.returncode != 0
    (rank,) = (rank for rank in json.loads(report.read_text())["ranks"] if rank["pid"] == victim.pid)
    assert f"rank {rank['rank']} on {rank['node']}: its worker (pid {victim.pid}) was killed by signal 9" in errors
    assert survivors(processes) == []


def test_a_dead_daemon_is_named_and_ends_the_job(script, daemon):
    nodes = daemon(), daemon()
    with running(
        *NO_RECOVERY, "--nodes", ",".join(node.address for node in nodes), script(ENDLESS_TRAINING)
    ) as launcher:
        workers = descendants(nodes[0]) + descendants(nodes[1])
        nodes[0].terminate()
        _, errors = launcher.communicate(timeout=60)
    assert launcher.returncode != 0
    assert f"lost the connection to node {nodes[0].address}" in errors
    assert survivors(workers) == []


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGHUP])
def test_nothing_outlives_the_launcher(script, number):
    stray = "import subprocess; subprocess.Popen(['sleep', '600'], start_new_session=True)"
    # Under nohup the launcher would inherit an ignored SIGHUP, and rightly go on.
    with running("--nodes", 2, script(stray + ENDLESS_TRAINING), prefix=["env", "--default-signal=HUP"]) as launcher:
        processes = descendants(launcher)
        folders = [Path(p.environ()["PMIX_SERVER_TMPDIR"]) for p in descendants(launcher, "meshwright-worker")]
        assert len(processes) == 7  # Two daemons and their workers, the script, its keeper and its child.
        launcher.send_signal(number)
        assert launcher.wait(timeout=60) in (-number, 128 + number)
    assert survivors(processes) == []
    assert not any(folder.exists() for folder in folders)


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_an_interrupt_reaches_the_script_once(script, send):
    text = """
import signal, time
caught = []
signal.signal(signal.SIGINT, lambda *_: caught.append(1))
print(flush=True)
while not caught:
    time.sleep(0.01)
time.sleep(1)
print(len(caught))
"""

    def as_from_a_terminal():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with running(script(text), start_new_session=True, preexec_fn=as_from_a_terminal) as launcher:
        send(launcher.pid, signal.SIGINT)
        assert launcher.communicate(timeout=60)[0] == "1\n"
    assert launcher.returncode == 0


@pytest.mark.parametrize(("listens", "why"), [(False, "Connection refused"), (True, "no answer within 5 s")])
def test_an_unreachable_node_is_named(script, daemon, listens, why):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        if listens:
            silent.listen()
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        outcome = launch("--nodes", f"{daemon().address},{address}", script(""))
    assert outcome.code == 1
    assert f"cannot connect to node {address}: {why}" in outcome.err


BAD_ID = """
import torch
def train(device, batches):
    torch.manual_seed(0)
    model = torch.nn.ModuleDict({"users": torch.nn.EmbeddingBag(9, 4, sparse=True)}).double().to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
    for ids in batches:
        try:
            loss = model.users(torch.tensor([ids]).to(device)).sin().sum()
            loss.backward()
            optimizer.step()
            loss.item()
        except IndexError as error:
            print(error)
        optimizer.zero_grad()
    return model.users.weight.cpu()
torch.testing.assert_close(train("cuda", [[1, 2], [2, 3], [4, 9], [3, 8]]), train("cpu", [[1, 2], [2, 3], [3, 8]]))
"""


def test_an_id_out_of_range_names_its_table_and_line_and_costs_only_that_step(script):
    outcome = launch("--nodes", 2, script(BAD_ID)).succeeded()
    assert "index out of range in self: it is 9, and the size is 9" in outcome.out
    assert "train.py:8, in the table 'users'" in outcome.out
