"""Runs the installed commands."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parent.parent
BUILD = Path(os.environ.get("MESHWRIGHT_BUILD_DIR", ROOT / "build" / "release"))
COMMANDS = Path(os.environ.get("MESHWRIGHT_COMMANDS", Path(sys.executable).parent))
CLUSTER = ROOT / "tests" / "cluster.yaml"
LIMIT_S = 600
LONG = "MESHWRIGHT_LONG_TESTS" in os.environ

# Trains until it is stopped, and says when it has begun.
ENDLESS_TRAINING = """
import itertools, torch
model = torch.nn.Linear(64, 64).to("mesh")
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for step in itertools.count():
    loss = model(torch.randn(32, 64).to("mesh")).square().mean()
    loss.backward()
    optimizer.step()
    loss.item()
    if step == 3:
        print("training", flush=True)
"""

# Prints how far a short training on the device ends from the same on the CPU.
COMPARED_TRAINING = """
import torch

def train(device):
    torch.manual_seed(0)
    layers = torch.nn.Linear(40, 300), torch.nn.Tanh(), torch.nn.Linear(300, 3)
    model = torch.nn.Sequential(*layers).double().to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(5):
        optimizer.zero_grad()
        model(torch.randn(33, 40).double().to(device)).square().mean().backward()
        optimizer.step()
    return torch.cat([p.detach().cpu().flatten() for p in model.parameters()])

print((train("mesh") - train("cpu")).abs().max().item())
"""

# Its caches end with 19 MiB. On the way it reads one, keeps one, and needs much memory for something else.
GROWING_CACHE = """
import torch
def decode(device):
    torch.manual_seed(0)
    caches, seen = [torch.randn(2, 6, 40, 512).to(device) for _ in range(8)], []
    for step in range(60):
        query = torch.randn(2, 6, 1, 512).to(device)
        for index in range(8):
            caches[index] = torch.cat([caches[index], query.add(index).sin()], 2)
            query = torch.nn.functional.scaled_dot_product_attention(query, caches[index], caches[index])
        seen.append(query.cpu())
        if step == 30:
            seen += [caches[0].cpu(), caches[1], caches[2].flatten(1, 2).sum(1).cpu()]
        if step == 40:
            seen.append(torch.ones(1800, 1024, device=device).cumsum(0).sum(1).cpu())
    return [each.cpu() for each in seen + caches]
expected, got = decode("cpu"), decode("mesh")
torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)
"""


@dataclass
class Outcome:
    code: int
    out: str
    err: str
    report: dict | None

    def succeeded(self):
        assert self.code == 0, f"exit {self.code}\n{self.out[-6000:]}\n{self.err[-3000:]}"
        return self


def words_of(*words):
    return [str(word) for word in words]


def slow_cluster(folder, bytes_per_second):
    """A cluster file in which ranks on one node have such a link."""
    (folder / "slow.yaml").write_text(CLUSTER.read_text().replace("second: 2.5e9", f"second: {bytes_per_second}"))
    return folder / "slow.yaml"


def with_fixed_rates(args):
    """On a busy machine a measurement would give other plans, so only the tests that ask for one get it."""
    return args if "--cluster" in args else ("--cluster", CLUSTER, *args)


def launch(*args, prefix=(), verb="launch", commands=COMMANDS, measures=False, **options):
    args = args if measures or verb != "launch" else with_fixed_rates(args)
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder) / "report.json"
        command = words_of(*prefix, commands / "meshwright", verb, "--report", report, *args)
        done = subprocess.run(command, capture_output=True, text=True, timeout=LIMIT_S, **options)
        return Outcome(
            done.returncode, done.stdout, done.stderr, json.loads(report.read_text()) if report.exists() else None
        )


@contextlib.contextmanager
def running(*args, prefix=(), **options):
    """A launcher whose script has printed its first line."""
    command = words_of(*prefix, COMMANDS / "meshwright", "launch", *with_fixed_rates(args))
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options) as launcher:
        try:
            assert launcher.stdout.readline(), launcher.stderr.read()
            yield launcher
        finally:
            launcher.kill()


def own_package_lists(folder):
    """Options for apt. They need no privilege, and the machine's lists may name versions that are gone."""
    (folder / "lists").mkdir(exist_ok=True)
    own = "-o", f"Dir::State::Lists={folder / 'lists'}", "-o", f"Dir::Cache={folder}"
    subprocess.run(["apt-get", *own, "-qq", "-o", "Acquire::Languages=none", "update"], check=True, timeout=LIMIT_S)
    return own


def assert_conforms(done):
    """The conformance suite stops at its first failure, and a lost peer is its last case."""
    assert done.returncode == 0, f"exit {done.returncode}\n{done.stdout[-6000:]}\n{done.stderr[-6000:]}"
    assert "passed: a lost peer" in done.stdout


def descendants(process, name=None):
    found = psutil.Process(process.pid).children(recursive=True)
    return sorted((p for p in found if name is None or Path(p.exe()).name == name), key=lambda p: p.pid)


def survivors(processes, seconds=10):
    def alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE
        return False

    deadline = time.monotonic() + seconds
    while any(map(alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return [process.cmdline() for process in processes if alive(process)]


class Daemon(subprocess.Popen):
    def __init__(self, *args, listen="127.0.0.1:0", prefix=()):
        command = words_of(*prefix, COMMANDS / "meshwrightd", "--listen", listen, *args)
        super().__init__(command, stdout=subprocess.PIPE, text=True)
        self.address = self.stdout.readline().split()[-1]

    def __exit__(self, *details):
        self.terminate()
        super().__exit__(*details)
