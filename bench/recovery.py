"""Measures recovery on the benchmark Llama: how soon a dead worker is noticed, how soon new workers hold the snapshot,
and what snapshots cost. Exits 1 if a target is missed.

A snapshot's cost is too small to show at the default interval, so it is found with a snapshot after nearly every step,
against runs without recovery in between, and then set against that interval.
"""

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil  # type: ignore[import-untyped]
from running import BENCH, MIB, WARM_UP_STEPS, Verdicts, cpu_name, meshwright, steady, train

NODES = ["--nodes", "2", "--set", "cluster.device=cpu"]
# As client/recovery/history.cpp has them.
LEAST_SECONDS_BETWEEN, COSTS_BETWEEN = 30, 50


def time_a_death(options: list[str]) -> tuple[float, dict[str, float]]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        own = "--set", "recovery.snapshot_every=3s", "--set", f"cluster.state_dir={folder}/state"
        words = *options, *own, "--report", folder / "report", BENCH / "train.py", folder / "steps", "--steps", 24
        with subprocess.Popen(meshwright("launch", *words), stderr=subprocess.PIPE, text=True) as launcher:
            assert launcher.stderr is not None
            while not any(folder.glob("state/*/*/snapshot-1-*")):  # The first is whole by then.
                if launcher.poll() is not None:
                    sys.exit(f"the job ended before its second snapshot\n{launcher.stderr.read()}")
                time.sleep(0.1)
            children = psutil.Process(launcher.pid).children(recursive=True)
            os.kill(next(each.pid for each in children if each.exe().endswith("-worker")), signal.SIGKILL)
            killed_at = time.monotonic()
            next(line for line in launcher.stderr if "was killed" in line)
            noticed = time.monotonic() - killed_at
            launcher.stderr.read()
        if launcher.returncode != 0:
            sys.exit("the job did not recover")
        return noticed, json.loads((folder / "report").read_text())["recoveries"][0]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args()
    print(cpu_name())
    judge = Verdicts()

    noticed, recovery = time_a_death([*NODES, "--set", "cluster.threads_per_device=1"])
    judge(f"a dead worker is noticed in {noticed * 1e3:.0f} ms (at most 1 s)", noticed <= 1)
    restored = recovery["restore_seconds"]
    judge(f"new workers hold the snapshot {restored:.1f} s later (at most 5)", restored <= 5)
    print(f"         and have replayed the journal after {recovery['seconds']:.1f} s")

    costs, intervals = [], []
    for _ in range(args.rounds):
        plain, _ = train([*NODES, "--set", "recovery.max_restarts=0"], "--steps", args.steps)
        saving, report = train([*NODES, "--set", "recovery.snapshot_every=1ms"], "--steps", args.steps)
        snapshots = report["snapshots"]
        extra = statistics.mean(
            a["seconds"] - b["seconds"] for a, b in zip(saving[WARM_UP_STEPS:], plain[WARM_UP_STEPS:], strict=True)
        )
        costs.append(extra * args.steps / snapshots["count"])
        intervals.append(max(LEAST_SECONDS_BETWEEN, COSTS_BETWEEN * snapshots["seconds"] / snapshots["count"]))
        size = snapshots["bytes"] / MIB
        print(f"  a step of {steady([plain], 'seconds'):.2f} s; a snapshot of {size:.0f} MiB adds {costs[-1]:.2f} s")
    share = statistics.median(costs) / statistics.median(intervals)
    judge(f"snapshots cost {share:.1%} at one every {statistics.median(intervals):.0f} s (under 3%)", share < 0.03)
    return judge.exit_code


if __name__ == "__main__":
    sys.exit(main())
