"""What the benchmarks share."""

import ctypes.util
import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from networks import ANYWHERE, Network

BENCH = Path(__file__).resolve().parent
COMMANDS = Path(os.environ.get("MESHWRIGHT_COMMANDS", Path(sys.executable).parent))
# By then a step has repeated, and has its final plan.
WARM_UP_STEPS = 3
WORKERS = 2
MIB = 1 << 20

Steps = list[dict[str, float]]


def meshwright(*words: object) -> list[str]:
    return [str(word) for word in (COMMANDS / "meshwright", *words)]


def settings(pins: dict[str, object]) -> list[str]:
    return [word for key, value in pins.items() for word in ("--set", f"parallel.{key}={value}")]


def train(
    options: list[str], *args: object, quiet: bool = False, network: Network = ANYWHERE
) -> tuple[Steps, dict[str, Any]]:
    """Runs train.py on workers of one thread each, and also gives the job's report."""
    with tempfile.TemporaryDirectory() as folder:
        output, report = Path(folder) / "steps.json", Path(folder) / "report.json"
        own = "--set", "cluster.threads_per_device=1", "--report", report
        launch = meshwright("launch", *own, *network.options, *options, BENCH / "train.py", output, *args)
        command = [*network.prefixes[0], *launch]
        subprocess.run(command, check=True, text=True, stderr=subprocess.PIPE if quiet else None)
        return json.loads(output.read_text()), json.loads(report.read_text())


@functools.cache
def peer_environment(threads: int) -> dict[str, str]:
    """With tcmalloc, as PyTorch's tuning guide advises. Without it a peer loses much time to page faults."""
    allocator = ctypes.util.find_library("tcmalloc_minimal") or sys.exit(
        "tcmalloc is missing. scripts/test installs it."
    )
    return os.environ | {"OMP_NUM_THREADS": str(threads), "CUDA_VISIBLE_DEVICES": "", "LD_PRELOAD": allocator}


def run_alone(threads: int, *args: object) -> Steps:
    """In plain PyTorch."""
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "steps.json"
        command = [sys.executable, *map(str, (BENCH / "train.py", output, *args))]
        subprocess.run(command, check=True, env=peer_environment(threads))
        steps: Steps = json.loads(output.read_text())
        return steps


def run_peer(name: str, *args: object, network: Network = ANYWHERE) -> list[Steps]:
    """Gives each rank's steps."""
    environment = peer_environment(1) | {"GLOO_SOCKET_IFNAME": network.interface}
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder) / f"rank{rank}.json" for rank in range(WORKERS)]
        ranks = []
        for rank, output in enumerate(outputs):
            words = BENCH / "train.py", output, *args, "--peer", name, rank, WORKERS, Path(folder) / "rendezvous"
            ranks.append(subprocess.Popen([*network.prefixes[rank], sys.executable, *map(str, words)], env=environment))
        if any([rank.wait() for rank in ranks]):
            sys.exit(f"{name} failed")
        return [json.loads(output.read_text()) for output in outputs]


def steady(runs: list[Steps], key: str) -> float:
    return statistics.median(step[key] for steps in runs for step in steps[WARM_UP_STEPS:])


def cpu_name() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), os.uname().machine)


class Verdicts:
    """Prints whether each target is met."""

    def __init__(self) -> None:
        self.exit_code = 0

    def __call__(self, text: str, met: bool) -> None:
        self.exit_code |= not met
        print(f"  {'met   ' if met else 'MISSED'} {text}", flush=True)
