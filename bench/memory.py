"""Plots speed against `memory.limit`, from none down to the smallest that fits, beside DDP and FSDP2.

Every run has two workers of one thread each. Run it with the Python that `scripts/test` set up, on an otherwise idle
machine. It exits 1 if a target is missed.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from matplotlib.figure import Figure
from running import MIB, WORKERS, Steps, Verdicts, cpu_name, run_peer, steady, train

PEERS = "ddp", "ddp+checkpoints", "fsdp2", "fsdp2+checkpoints"
TARGET_LIMIT_MIB, LEAST_SPEED = 1280, 0.75
CODE_MIB, MOST_FORECAST_ERROR = 350, 0.02


@dataclass
class Point:
    name: str
    limit_mib: int | None = None
    runs: list[Steps] = field(default_factory=list)
    resident_mib: float = 0
    counted_mib: float = 0
    predicted_mib: float = 0
    recomputed_ops: int = 0

    @property
    def seconds(self) -> float:
        return steady(self.runs, "seconds")

    def run(self, script_args: list[object]) -> None:
        if self.name in PEERS:
            ranks = run_peer(self.name, *script_args)
            self.runs.append(ranks[0])
            self.resident_mib = max(steps[-1]["peak_rss_bytes"] for steps in ranks) / MIB
            return
        steps, report = train(options(self.limit_mib), *script_args)
        self.runs.append(steps)
        self.resident_mib = max(rank["peak_rss_bytes"] for rank in report["ranks"]) / MIB
        self.counted_mib = max(rank["peak_bytes"] for rank in report["ranks"]) / MIB
        self.predicted_mib = max(plan["predicted_peak_bytes"] for plan in report["plans"]) / MIB
        self.recomputed_ops = max(report["plans"], key=lambda plan: plan["runs"] * plan["ops"])["recomputed_ops"]


def options(limit_mib: int | None) -> list[str]:
    return ["--devices-per-node", str(WORKERS), "--set", f"memory.limit={f'{limit_mib}MiB' if limit_mib else 'auto'}"]


def smallest_limit_mib(script_args: list[object]) -> int:
    try:
        train(options(1), *script_args, quiet=True)
    except subprocess.CalledProcessError as refusal:
        if found := re.search(r"smallest limit that would work is (\d+)MiB", refusal.stderr):
            return int(found[1])
        sys.exit(refusal.stderr)
    sys.exit("a limit of 1 MiB was not refused")


def plot(ours: list[Point], peers: list[Point], title: str, file: Path) -> None:
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    fastest = ours[0].seconds
    ours = sorted(ours, key=lambda point: point.limit_mib or point.counted_mib)
    speeds = [fastest / point.seconds for point in ours]
    axes.plot([point.limit_mib or point.counted_mib for point in ours], speeds, "o-", label="Meshwright: its limit")
    axes.plot([point.resident_mib for point in ours], speeds, "x", color="C0", label="Meshwright: resident")
    for point, marker in zip(peers, "sD^v", strict=False):
        axes.plot(point.resident_mib, fastest / point.seconds, marker, label=f"{point.name}: resident")
    axes.set(title=title, xlabel="MiB on each worker", ylabel="Speed, against Meshwright without a limit")
    axes.set(xlim=(0, None), ylim=(0, 1.1 * max(speeds)))
    axes.grid(alpha=0.3)
    axes.legend(loc="lower left")
    figure.savefig(file)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="gpt2", choices=["gpt2", "llama"])
    parser.add_argument("--rows", type=int, help="in the batch, instead of the workload's own")
    parser.add_argument("--limits", type=int, default=3, help="how many, from the smallest up")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--steps", type=int, default=7)
    parser.add_argument("--plot", type=Path, default=Path(tempfile.gettempdir()) / "memory.svg")
    args = parser.parse_args()
    script_args = ["--model", args.model, "--steps", args.steps, *(["--rows", args.rows] if args.rows else [])]
    is_target = args.model == "gpt2" and not args.rows

    smallest = smallest_limit_mib(script_args)
    free = Point("no limit")
    free.run(script_args)
    spacing = max(free.counted_mib - smallest, 0) / args.limits
    limits = {smallest + int(index * spacing) for index in range(args.limits)} | (
        {TARGET_LIMIT_MIB} if is_target else set()
    )
    limited = [Point(f"{limit} MiB", limit) for limit in sorted(limits, reverse=True)]
    peers = [Point(name) for name in PEERS]
    for point in limited + peers + ([free, *limited, *peers]) * (args.rounds - 1):
        point.run(script_args)
    plot([free, *limited], peers, f"{args.model} on {WORKERS} workers, {cpu_name()}", args.plot)

    print(f"{cpu_name()}; the plot is in {args.plot}")
    judge = Verdicts()
    for point in (free, *limited, *peers):
        speed = free.seconds / point.seconds
        print(f"{point.name}: {point.seconds * 1e3:.0f} ms, speed {speed:.2f}, {point.resident_mib:.0f} MiB resident")
        if point in peers:
            continue
        error = point.predicted_mib / point.counted_mib - 1
        text = f"{point.counted_mib:.0f} MiB counted, predicted {error:+.1%}; {point.recomputed_ops} ops recomputed"
        judge(text, abs(error) <= MOST_FORECAST_ERROR)
        if point.limit_mib:
            holds = point.counted_mib <= point.limit_mib and point.resident_mib <= point.limit_mib + CODE_MIB
            judge(f"within the limit, and resident within {CODE_MIB} MiB of it", holds)
        if is_target and point.limit_mib == TARGET_LIMIT_MIB:
            judge(f"at least {LEAST_SPEED} of the speed without a limit", speed >= LEAST_SPEED)
    return judge.exit_code


if __name__ == "__main__":
    sys.exit(main())
