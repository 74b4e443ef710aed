import json
import re

import pytest
from jobs import COMMANDS, COMPARED_TRAINING, ENDLESS_TRAINING
from network import Network
from servers import slurm_cluster
from watching import eventually

SAVING = """
import signal, time, torch
heard = []
for number in signal.SIGUSR1, signal.SIGTERM:
    signal.signal(number, lambda number, _: heard.append(signal.Signals(number).name))
count = torch.zeros(3, 3, device="mesh")
print("begun", count.sum().item(), flush=True)
for _ in range(2):
    while not heard:
        time.sleep(0.05)
    time.sleep(2)
    count += 1
    print(heard.pop(0), (count @ count).sum().item(), flush=True)
"""


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    with Network(2) as wires, slurm_cluster(wires, tmp_path_factory.mktemp("slurm")) as client:
        client.addresses = [host.address for host in wires.hosts]
        yield client


def test_a_job_takes_the_whole_allocation_and_says_so(slurm, script, tmp_path):
    options = "--set", "cluster.device=cpu", "--set", "parallel.data=2", "--report", tmp_path / "report.json"
    done = slurm("salloc", "-N2", COMMANDS / "meshwright", "launch", *options, script(COMPARED_TRAINING))
    assert done.returncode == 0, done.stderr
    assert float(done.stdout) < 1e-12
    assert "running on Slurm's nodes n1, n2" in done.stderr
    ranks = json.loads((tmp_path / "report.json").read_text())["ranks"]
    assert [rank["node"].split(":")[0] for rank in ranks] == slurm.addresses


@pytest.mark.parametrize(
    ("request_words", "cores"),
    [
        ("--gpus=16", 1),
        ("--ntasks-per-node=8 --gpus-per-task=1", 8),
        ("--ntasks-per-node=8 -c 12 --gpus-per-node=8", 96),
    ],
)
@pytest.mark.parametrize("submit", ["salloc", "sbatch"])
def test_each_daemon_gets_all_of_its_nodes_gpus_and_cores(slurm, script, tmp_path, submit, request_words, cores):
    # Slurm tells a step its GPUs, and keeps its cores in its own records.
    note = f"echo $CUDA_VISIBLE_DEVICES $(scontrol -o show step $SLURM_JOB_ID.$SLURM_STEP_ID) >>{tmp_path}/steps"
    daemon = script(f'#!/bin/sh\n{note}\nexec {COMMANDS / "meshwrightd"} "$@"\n', "daemon")
    daemon.chmod(0o755)
    options = "--set", "cluster.device=cpu", "--set", f"cluster.daemon_command={daemon}"
    job = script(f"#!/bin/sh\nexec {COMMANDS / 'meshwright'} launch {' '.join(options)} {script('')}\n", "job")
    job.chmod(0o755)
    waiting = ["--wait", "-o", tmp_path / "out"] if submit == "sbatch" else []
    done = slurm(submit, *waiting, "-N2", *request_words.split(), job)
    assert done.returncode == 0, done.stderr + "".join(file.read_text() for file in tmp_path.glob("out"))
    steps = [line.split() for line in (tmp_path / "steps").read_text().splitlines()]
    assert [(step[0], f"CPUs={cores}" in step) for step in steps] == [("0,1,2,3,4,5,6,7", True)] * 2, steps


def test_duplicate_launchers_are_refused(slurm, script):
    done = slurm("srun", "-N2", COMMANDS / "meshwright", "launch", script("print('ran')"))
    assert (done.returncode, done.stdout) == (2, "")
    assert "srun has started 2 launchers" in done.stderr


def test_the_script_hears_slurms_warnings_and_can_still_use_the_device(slurm, script, tmp_path):
    out = tmp_path / "out"
    command = f"exec {COMMANDS / 'meshwright'} launch --set cluster.device=cpu {script(SAVING)}"
    job = slurm("sbatch", "--parsable", "-N2", "-o", out, "--wrap", command).stdout.strip()

    def await_line(word):
        def has_it():
            ended = not slurm("squeue", "-h", "-j", job).stdout
            found = out.exists() and f"\n{word}" in out.read_text()
            assert found or not ended, out.read_text()
            return found

        eventually(has_it)

    await_line("begun")
    slurm("scancel", "--signal=USR1", job)  # The steps, and then the launcher.
    slurm("scancel", "--signal=USR1", "--batch", job)
    await_line("SIGUSR1 27.0")
    slurm("scancel", job)
    await_line("SIGTERM 108.0")
    assert "recovering" not in out.read_text()


def test_a_daemon_that_is_lost_is_started_again_and_rejoins(slurm, script, tmp_path):
    out = tmp_path / "out"
    options = "--set cluster.device=cpu --set recovery.timeout=3s --set recovery.snapshot_every=300ms"
    command = f"exec {COMMANDS / 'meshwright'} launch {options} {script(ENDLESS_TRAINING)}"
    job = slurm("sbatch", "--parsable", "-N2", "-o", out, "--wrap", command).stdout.strip()
    try:
        eventually(lambda: out.exists() and "training" in out.read_text())
        slurm("scancel", "--signal=KILL", f"{job}.1")
        eventually(
            lambda: re.search("(?s)on 1 rank.*is back, and rejoins.*recovered in .* on 2 ranks", out.read_text())
        )
    finally:
        print(out.read_text())
        slurm("scancel", "--signal=KILL", "--full", job)
