"""Times Meshwright against PyTorch DDP on Gloo, in turns on the same cores, and checks the project's targets.

Run it with the Python that `scripts/test` set up, on an otherwise idle machine. It exits 1 if a target is missed.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from running import BENCH, WORKERS, Steps, Verdicts, cpu_name, meshwright, run_peer, steady, train

PEAK_PROGRAM = BENCH.parent / "build" / "release" / "bin" / "peak"
# Where DDP already uses much of the cores' peak there is less to gain, and the lower target holds.
SPEEDUP, SPEEDUP_NEAR_PEAK, NEAR_PEAK = 1.3, 1.1, 0.4
MICROSECONDS_PER_OP, FIRST_STEP_SECONDS = 15, 10
LOSS_TOLERANCE = 1e-3


@dataclass
class Launched:
    steps: Steps
    first_step_seconds: float
    report: dict[str, Any]


def run_meshwright(options: list[str], steps: int) -> Launched:
    start = time.time()
    times, report = train(options, "--steps", steps)
    return Launched(times, times[0]["ended_at"] - start, report)


def measure_feed(options: list[str]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "feed.json"
        words = "--set", "cluster.threads_per_device=1", *options, BENCH / "feed.py", output
        subprocess.run(meshwright("launch", *words), check=True)
        return float(json.loads(output.read_text()))


def check_same_training(ours: Steps, theirs: list[Steps]) -> None:
    for index, step in enumerate(ours):
        expected = statistics.mean(rank[index]["loss"] for rank in theirs)
        if abs(step["loss"] - expected) > LOSS_TOLERANCE * expected:
            sys.exit(f"the runs differ: at step {index} the loss is {step['loss']}, but DDP's is {expected}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=15)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="passed to Meshwright")
    args = parser.parse_args()
    if not PEAK_PROGRAM.exists():
        sys.exit(f"{PEAK_PROGRAM} is missing. scripts/test builds it.")
    settings = [word for setting in args.set for word in ("--set", setting)]
    clusters = {
        "two nodes": ["--nodes", str(WORKERS), *settings],
        "one node": ["--devices-per-node", str(WORKERS), *settings],
    }

    peer: list[Steps] = []
    runs: dict[str, list[Launched]] = {name: [] for name in clusters}
    for _ in range(args.rounds):
        ranks = run_peer("ddp", "--steps", args.steps)
        peer.append(ranks[0])
        for name, options in clusters.items():
            runs[name].append(run_meshwright(options, args.steps))
            check_same_training(runs[name][-1].steps, ranks)
    feed = measure_feed(clusters["two nodes"])

    peak = WORKERS * float(subprocess.check_output([PEAK_PROGRAM])) * 1e9
    flops = sum(rank["flops"] for rank in runs["two nodes"][0].report["ranks"]) / args.steps
    peer_seconds = steady(peer, "seconds")
    target = SPEEDUP_NEAR_PEAK if flops / peer_seconds > NEAR_PEAK * peak else SPEEDUP
    print(f"{cpu_name()}: {WORKERS} cores peak at {peak / 1e9:.0f} GFLOP/s; the step is {flops / 1e9:.0f} GFLOP")
    print(f"DDP: {peer_seconds * 1e3:.0f} ms a step, {flops / peer_seconds / peak:.0%} of peak")

    judge = Verdicts()
    for name, launched in runs.items():
        steps = [run.steps for run in launched]
        seconds = steady(steps, "seconds")
        work = [rank["flops"] for rank in launched[0].report["ranks"]]
        ops = sum(plan["ops"] for plan in launched[0].report["plans"] if plan["runs"] > args.steps / 2)
        per_op = steady(steps, "issue_seconds") / ops * 1e6
        first = statistics.median(run.first_step_seconds for run in launched)
        print(f"Meshwright, {name}: {seconds * 1e3:.0f} ms a step, {flops / seconds / peak:.0%} of peak")
        judge(f"{peer_seconds / seconds:.2f}x DDP (at least {target})", peer_seconds / seconds >= target)
        judge(f"{max(work) / args.steps / flops:.0%} of the work on the busier rank", max(work) < 0.6 * sum(work))
        judge(
            f"{per_op:.1f} us an op for {ops} ops, Python and autograd included (at most {MICROSECONDS_PER_OP})",
            per_op <= MICROSECONDS_PER_OP,
        )
        judge(f"first step ends after {first:.1f} s (at most {FIRST_STEP_SECONDS})", first <= FIRST_STEP_SECONDS)
    print(f"One script feeds {feed / 1e6:.0f} MB/s to two nodes")
    return judge.exit_code


if __name__ == "__main__":
    sys.exit(main())
