"""`mw.init`, and Ctrl-C with it and under `launch`."""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import time

import meshwright as mw
import pytest
from jobs import COMMANDS, COMPARED_TRAINING, LIMIT_S, descendants, survivors, words_of


@contextlib.contextmanager
def as_from_a_terminal(*words, **options):
    with subprocess.Popen(
        words_of(*words),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        **options,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def expect(process, text):
    line = process.stdout.readline()
    assert line == f"{text}\n", line or process.stderr.read()


def proceed(process):
    print(file=process.stdin, flush=True)


LATE_START = """
import os, pytest, torch
from safetensors import safe_open
import meshwright as mw

torch.manual_seed(5)
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Sequential(torch.nn.Linear(4, 1)))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
def step(device):
    optimizer.zero_grad()
    model[1](model[0](torch.ones(6, 4, device=device))).sum().backward()
    optimizer.step()
step("cpu")

mw.init(config="job.yaml", settings={"kernels.tuned": False}, report="report.json")
mw.init(nodes=2)
with pytest.raises(RuntimeError, match="already started a job, without nodes=3"):
    mw.init(nodes=3)
assert os.environ["GREETING"] == "hello" and not {"RANK", "MESHWRIGHT_TICKET"} & set(os.environ)
assert torch.mesh.initial_seed() == 5 and torch.get_device_module() is torch.mesh

bias = model[1][0].bias.item()
model.to("cuda")
step("cuda")
assert model[1][0].bias.item() == pytest.approx(bias - 0.6)

from safetensors.torch import save_file
save_file(model.state_dict(), "model.safetensors")
assert safe_open("model.safetensors", "pt", "mesh").get_tensor("0.bias").is_mesh
"""

JOB = """
cluster: {nodes: 2}
parallel: {pipeline: 2}
env: {GREETING: hello}
modules:
  "0": {stage: 0}
  "1.0": {stage: 1}
"""


def test_init_works_after_pytorch_has_been_used_and_follows_its_job_file(script, tmp_path):
    script(JOB, "job.yaml")
    words = words_of(sys.executable, script(LATE_START + COMPARED_TRAINING))
    environment = os.environ | {"RANK": "3"}
    done = subprocess.run(words, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=LIMIT_S)
    assert done.returncode == 0, done.stderr
    assert float(done.stdout) < 1e-12
    report = json.loads((tmp_path / "report.json").read_text())
    assert [rank["flops"] > 0 for rank in report["ranks"]] == [True, True]


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"nodes": 2.5}, TypeError, "nodes is 2.5, but must be a count or a list of hosts"),
        ({"nodes": []}, TypeError, "a list of hosts"),
        ({"settings": ["a=1"]}, TypeError, "a dict of dotted keys"),
        ({"config": 3}, TypeError, "must be a path"),
        ({"config": "missing.yaml"}, FileNotFoundError, "missing.yaml"),
        ({"nodes": 0}, ValueError, "mw.init: cluster.nodes"),
        ({"nodes": -1}, ValueError, "mw.init: cluster.nodes"),
        ({"settings": {"parallel.dta": 2}}, ValueError, "mw.init: .*parallel.dta"),
        ({"nodes": 2, "settings": {"parallel.data": 3}}, ValueError, "does not divide the cluster.s 2 ranks"),
        ({"secret_file": "missing"}, RuntimeError, "could not start the job: .*missing"),
    ],
)
def test_bad_input_is_named_and_installs_nothing(options, error, text):
    with pytest.raises(error, match=text):
        mw.init(**options)
    assert "meshwright.device._device" not in sys.modules


INTERRUPTED = """
import itertools, os, time, torch
import meshwright as mw

mw.init(nodes=2)
layer = torch.nn.Linear(8, 8).double().cuda()
optimizer = torch.optim.SGD(layer.parameters(), 0.1)
x = torch.ones(4, 8).double().cuda()

def step():
    optimizer.zero_grad()
    loss = layer(x).sum()
    loss.backward()
    optimizer.step()
    return loss

def check():
    before = layer.bias.detach().cpu()
    step()
    torch.testing.assert_close(layer.bias.detach().cpu(), before - 0.4)

def read():
    step().item()

def synchronize():
    step()
    torch.cuda.synchronize()

def run_ahead():
    while True:
        step()

def accumulate():
    while True:
        layer(x).sum().backward()

def record():
    with torch.no_grad():
        for count in itertools.count():
            layer(x.new_ones(count % 500 + 1, 8)).erf()

for _ in range(4):
    check()
for _ in range(4):
    layer(x).sum().backward()
for work in (read, synchronize, run_ahead, accumulate, record):
    check()
    print("ready", flush=True)
    input()
    try:
        print(work.__name__, flush=True)
        work()
    except KeyboardInterrupt:
        print("interrupted", flush=True)
    input()
check()
if os.fork() == 0:
    os.read(0, 1)
    os._exit(0)
print("usable", flush=True)
time.sleep(600)
"""


@pytest.mark.parametrize(
    "starter", [[sys.executable], [COMMANDS / "meshwright", "launch", "--nodes", 2]], ids=["init", "launch"]
)
def test_ctrl_c_leaves_the_device_usable_and_sigkill_leaves_no_job(script, starter):
    with as_from_a_terminal(*starter, script(INTERRUPTED)) as process:
        for work in ("read", "synchronize", "run_ahead", "accumulate", "record"):
            expect(process, "ready")
            # With a worker frozen, a wait ends only if it is interrupted.
            worker = descendants(process, "meshwright-worker")[0]
            worker.suspend()
            try:
                proceed(process)
                expect(process, work)
                time.sleep(0.6)  # For the script to reach its wait.
                os.killpg(process.pid, signal.SIGINT)
                assert select.select([process.stdout], [], [], 10)[0], f"{work} was not interrupted"
                expect(process, "interrupted")
            finally:
                worker.resume()
            proceed(process)
        expect(process, "usable")
        job = [p for name in ("meshwright", "meshwrightd", "meshwright-worker") for p in descendants(process, name)]
        assert len(job) == 5
        process.kill()
        assert survivors(job) == []


NOTEBOOK = """
import io, sys, time, pytest, torch
import meshwright as mw

mw.init(settings={"recovery.max_restarts": 0})
sys.stderr = cell = io.StringIO()
assert torch.ones(2).cuda().sum().item() == 2
print("ready", flush=True)
while not cell.getvalue():
    time.sleep(0.01)
with pytest.raises(RuntimeError, match="rank 0"):
    torch.ones(2).cuda().sum().item()
print(cell.getvalue())
"""


def test_a_failure_shows_in_the_notebook_and_in_the_exit_code(script):
    with as_from_a_terminal(sys.executable, script(NOTEBOOK)) as process:
        expect(process, "ready")
        descendants(process, "meshwright-worker")[0].kill()
        assert "was killed by signal 9" in process.communicate(timeout=60)[0]
    assert process.returncode == 1
