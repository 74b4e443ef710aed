"""Checks that the planner's own choice is as fast as any pinned layout, and that its forecasts hold.

Two workers of one thread each train on one machine, and then in two network namespaces joined by a link of 1 Gbit/s,
which needs root. Run it with the Python that `scripts/test` set up, on an otherwise idle machine. It exits 1 if a
target is missed.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from networks import NETWORKS, Network
from running import BENCH, Steps, Verdicts, cpu_name, meshwright, settings, steady

LAYOUTS: dict[str, dict[str, object]] = {
    "auto": {},
    "data": {"data": 2},
    "zero3": {"data": 2, "zero": 3},
    "tensor": {"tensor": 2},
    "pipeline": {"pipeline": 2},
}
MOST_SLOWDOWN, MOST_FORECAST_ERROR = 1.10, 0.25


@dataclass
class Timed:
    layout: str = ""
    predicted_seconds: float = 0
    runs: list[Steps] = field(default_factory=list)

    def run(self, cluster: Network, model: str, pins: dict[str, object], steps: int) -> None:
        with tempfile.TemporaryDirectory() as folder:
            output, report = Path(folder) / "steps.json", Path(folder) / "report.json"
            options = *cluster.options, "--set", "cluster.threads_per_device=1", "--report", report, "--show-plan"
            script = BENCH / "train.py", output, "--model", model, "--steps", steps
            done = subprocess.run(
                [*cluster.prefixes[0], *meshwright("launch", *options, *settings(pins), *script)],
                stderr=subprocess.PIPE,
                text=True,
            )
            if done.returncode:
                sys.exit(done.stderr)
            self.runs.append(json.loads(output.read_text()))
            plans = json.loads(report.read_text())["plans"]
        self.layout = [line.split(maxsplit=1)[1] for line in done.stderr.splitlines() if line.startswith("  layout")][
            -1
        ]
        self.predicted_seconds = sum(plan["predicted_seconds"] for plan in plans if plan["runs"] > steps / 2)

    @property
    def seconds(self) -> float:
        return steady(self.runs, "seconds")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=["llama", "gpt2", "resnet50"])
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--steps", type=int, default=8)
    args = parser.parse_args()

    print(cpu_name())
    judge = Verdicts()
    for network in args.networks:
        with NETWORKS[network]() as cluster:
            for model in args.models:
                timings = {name: Timed() for name in ("auto", *args.layouts)}
                for _ in range(args.rounds):
                    for name, timed in timings.items():
                        timed.run(cluster, model, LAYOUTS[name], args.steps)
                print(f"{model}, {network}")
                for name, timed in timings.items():
                    figures = f"{timed.seconds * 1e3:6.0f} ms, predicted {timed.predicted_seconds * 1e3:6.0f}"
                    print(f"  {name:9}{figures}: {timed.layout}")
                auto = timings.pop("auto")
                error = auto.predicted_seconds / auto.seconds - 1
                judge(f"the forecast is off by {error:+.0%}", abs(error) <= MOST_FORECAST_ERROR)
                if timings:
                    slowdown = auto.seconds / min(timed.seconds for timed in timings.values())
                    judge(f"auto takes {slowdown:.2f} times as long as the best pin", slowdown <= MOST_SLOWDOWN)
    return judge.exit_code


if __name__ == "__main__":
    sys.exit(main())
