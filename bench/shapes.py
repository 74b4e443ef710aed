"""Trains GPT-2 124M on a new length in every step, and counts its plans."""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from running import WORKERS, Verdicts, cpu_name, meshwright

MOST_PLANS = 8


def train(lengths: int) -> None:
    import torch
    from workloads import gpt2

    workload = gpt2()
    model = workload.model.to("mesh")
    optimizer = workload.optimizer(model.parameters())
    for length in random.Random(0).sample(range(8, 8 + lengths), lengths):
        optimizer.zero_grad()
        loss = workload.loss(model, torch.randint(1000, (2, length)).to("mesh"))
        loss.backward()
        optimizer.step()
        loss.item()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=int, default=60)
    parser.add_argument("--train", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.train:
        train(args.lengths)
        return 0

    print(cpu_name(), flush=True)
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder) / "report.json"
        options = "--devices-per-node", WORKERS, "--report", report
        subprocess.run(meshwright("launch", *options, __file__, "--train", "--lengths", args.lengths), check=True)
        plans = [plan for plan in json.loads(report.read_text())["plans"] if plan["ops"] > 1000]
    for plan in plans:
        print(f"  planned in {plan['planning_seconds']:.2f} s, for {plan['runs']} runs")
    judge = Verdicts()
    judge(f"{len(plans)} plans for {args.lengths} lengths, at most {MOST_PLANS}", len(plans) <= MOST_PLANS)
    return judge.exit_code


if __name__ == "__main__":
    sys.exit(main())
