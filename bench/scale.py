"""Measures the script's bytes and processor time for a step, on real daemons whose workers only answer."""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from running import BENCH, Verdicts, cpu_name

sys.path.append(str(BENCH.parent / "tests"))
stand_ins: Any = __import__("stand_ins")

CLUSTERS = (16, 8), (128, 1), (128, 8)
WARM_UP_STEPS, STEPS = 5, 40
BATCH_BYTES = 1024 * 16 * 4


def measure(folder: Path, options: dict[str, Any], nodes: int, devices: int) -> tuple[float, float, float]:
    """A step's bytes besides the batch, its processor time, and the seconds until the first steps have ended."""
    totals = []
    for steps in 1, STEPS + 1:
        pins = f"parallel.data={nodes * devices}", "parallel.zero=1", "recovery.max_restarts=0", "recovery.timeout=60s"
        words = "launch", f"--nodes={nodes}", f"--devices-per-node={devices}", *(f"--set={pin}" for pin in pins)
        command = *options["prefix"], options["commands"] / "meshwright", *words, "--report", folder / "report"
        start = time.monotonic()
        with subprocess.Popen([*command, folder / "train.py"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
            assert job.stdin and job.stdout
            with contextlib.closing(job.stdin):
                job.stdin.write(f"{WARM_UP_STEPS}\n{steps}\n".encode())
            job.stdout.readline()
            started = time.monotonic() - start
            seconds = float(job.stdout.readline().split()[1])
        totals.append(sum(json.loads((folder / "report").read_text())["script"].values()))
    return (totals[1] - totals[0]) / STEPS - BATCH_BYTES, seconds, started


def main() -> int:
    verdict, figures = Verdicts(), {}
    print(cpu_name())
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "train.py").write_text(stand_ins.STEPPING)
        options = stand_ins.install_stand_ins(folder / "bin")
        for nodes, devices in CLUSTERS:
            size, seconds, started = figures[nodes, devices] = measure(folder, options, nodes, devices)
            print(f"  {nodes} x {devices}: {size / 1024:.0f} KiB, {seconds * 1e3:.1f} ms, begun in {started:.0f} s")
    for index, what in enumerate(("bytes", "time")):
        ratio = figures[128, 8][index] / figures[128, 1][index]
        verdict(f"8 times the ranks take {ratio:.2f} times the {what}, at most 1.5", ratio <= 1.5)
    return verdict.exit_code


if __name__ == "__main__":
    sys.exit(main())
