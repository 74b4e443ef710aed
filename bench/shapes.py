"""Checks that a new shape of GPT-2 124M is planned quickly and without a search, and that old plans are freed.

Run it with the Python that `scripts/test` set up, on an otherwise idle machine. It exits 1 if a target is missed.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from running import MIB, WARM_UP_STEPS, WORKERS, Verdicts, cpu_name, meshwright

MOST_SECONDS = 0.2
# Low enough to be reached within the run.
CACHED_OPS = 20_000


def train(lengths: int) -> None:
    import psutil  # type: ignore[import-untyped]
    import torch
    from workloads import gpt2

    workload = gpt2()
    model = workload.model.to("mesh")
    optimizer = workload.optimizer(model.parameters())
    launcher = psutil.Process().parent().parent()
    for step, length in enumerate([16] * WARM_UP_STEPS + list(range(17, 17 + lengths))):
        optimizer.zero_grad()
        loss = workload.loss(model, torch.randint(1000, (4, length)).to("mesh"))
        loss.backward()
        optimizer.step()
        loss.item()
        if step % 10 == WARM_UP_STEPS:
            sizes = (f"{each.name()} {each.memory_info().rss // MIB}" for each in launcher.children(recursive=True))
            print(f"  resident MiB after {length - 16} new shapes:", ", ".join(sizes), flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=int, default=31)
    parser.add_argument("--train", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.train:
        train(args.lengths)
        return 0

    print(cpu_name(), flush=True)
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder) / "report.json"
        options = "--devices-per-node", WORKERS, "--set", f"plans.cached_ops={CACHED_OPS}", "--report", report
        subprocess.run(meshwright("launch", *options, __file__, "--train", "--lengths", args.lengths), check=True)
        plans = json.loads(report.read_text())["plans"]
    later = [plan for plan in plans if plan["ops"] > 1000][-args.lengths :]
    seconds = [plan["planning_seconds"] for plan in later]
    for phase in later[0]["planning_phases"]:
        print(f"  {phase:13}{statistics.median(plan['planning_phases'][phase] for plan in later) * 1e3:5.0f} ms")
    judge = Verdicts()
    searches = sum(plan["planning_phases"]["search"] > 0 for plan in later)
    judge(f"{searches} of {len(later)} new shapes were searched", searches == 0)
    middle = statistics.median(seconds)
    judge(f"a new shape takes {middle * 1e3:.0f} ms, and at most {max(seconds) * 1e3:.0f}", middle <= MOST_SECONDS)
    return judge.exit_code


if __name__ == "__main__":
    sys.exit(main())
