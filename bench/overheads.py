"""Times what Meshwright adds around the computing: recording, the first step, feeding, and a step of a tiny model.

Run it with the Python that `scripts/test` set up, on an otherwise idle machine. It exits 1 if a target is missed.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from running import BENCH, WORKERS, Verdicts, cpu_name, meshwright, run_alone, steady, train

MICROSECONDS_PER_OP, FIRST_STEP_SECONDS, TINY_EXTRA_SECONDS = 15, 10, 1e-3
TINY = "--model", "mlp", "--steps", 2000
TINY_ROUNDS = 3  # A run lasts only a second or two, so one alone may fall wholly into a slow spell of the machine's.


def measure_feed(options: list[str]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "feed.json"
        words = "--set", "cluster.threads_per_device=1", *options, BENCH / "feed.py", output
        subprocess.run(meshwright("launch", *words), check=True)
        return float(json.loads(output.read_text()))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=15)
    args = parser.parse_args()
    print(cpu_name())
    judge = Verdicts()
    for option in "--nodes", "--devices-per-node":
        start = time.time()
        steps, report = train([option, str(WORKERS)], "--steps", args.steps)
        work = [rank["flops"] for rank in report["ranks"]]
        ops = sum(plan["ops"] for plan in report["plans"] if plan["runs"] > args.steps / 2)
        per_op = steady([steps], "issue_seconds") / ops * 1e6
        first = steps[0]["ended_at"] - start
        print(f"The Llama with {option} {WORKERS}: {steady([steps], 'seconds') * 1e3:.0f} ms a step")
        judge(f"{max(work) / sum(work):.0%} of the work on the busier rank", max(work) < 0.6 * sum(work))
        judge(
            f"{per_op:.1f} us an op for {ops} ops, Python and autograd included (at most {MICROSECONDS_PER_OP})",
            per_op <= MICROSECONDS_PER_OP,
        )
        judge(f"first step ends after {first:.1f} s (at most {FIRST_STEP_SECONDS})", first <= FIRST_STEP_SECONDS)

    rounds = [(run_alone(1, *TINY), train([], *TINY, quiet=True)[0]) for _ in range(TINY_ROUNDS)]
    eager, ours = (steady(list(runs), "seconds") for runs in zip(*rounds, strict=True))
    print(f"A tiny MLP in eager PyTorch: {eager * 1e3:.2f} ms a step")
    judge(f"{ours * 1e3:.2f} ms on one worker (at most 1 more)", ours <= eager + TINY_EXTRA_SECONDS)
    print(f"One script feeds {measure_feed(['--nodes', str(WORKERS)]) / 1e6:.0f} MB/s to two nodes")
    return judge.exit_code


if __name__ == "__main__":
    sys.exit(main())
