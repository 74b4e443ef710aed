"""Checks that a model larger than any worker trains, and that a long job's memory stays flat.

Run it with the Python that `scripts/test` set up. It needs 9 GiB of free memory, and exits 1 if a target is missed.
"""

import json
import math
import subprocess
import sys

from running import BENCH, MIB, Verdicts, meshwright, train

GIB = 1 << 30
WORKERS, LIMIT, STATE, LAUNCHER = 4, 2 * GIB, 6 * GIB, GIB
BYTES_PER_WEIGHT_BYTE = 4  # The weight, its gradient and Adam's two moments.
STEPS, MOST_GROWTH = 2000, 2 * MIB


def main() -> int:
    judge = Verdicts()
    options = ["--nodes", "2", "--devices-per-node", str(WORKERS // 2), "--set", f"memory.limit={LIMIT}B"]
    steps, report = train(options, "--model", "llama-400m", "--steps", 4, "--on-device")
    state = BYTES_PER_WEIGHT_BYTE * steps[0]["weight_bytes"]
    peak, resident = (max(rank[key] for rank in report["ranks"]) for key in ("peak_bytes", "peak_rss_bytes"))
    print(f"{WORKERS} workers with a limit of {LIMIT // MIB} MiB")
    judge(f"{state / GIB:.2f} GiB of state trains", state >= STATE and all(math.isfinite(s["loss"]) for s in steps))
    judge(f"a worker peaks at {peak / MIB:.0f} MiB, {resident / MIB:.0f} resident", peak <= LIMIT)
    judge(f"the script peaks at {steps[-1]['peak_rss_bytes'] / MIB:.0f} MiB", steps[-1]["peak_rss_bytes"] < LAUNCHER)

    print(f"Resident memory from step {STEPS // 10} to step {STEPS}")
    output = subprocess.check_output(meshwright("launch", "--nodes", 2, BENCH / "long.py", STEPS // 10, STEPS))
    early, late = map(json.loads, output.splitlines())
    for name, before in early.items():
        judge(f"{name}: {before / MIB:.1f} to {late[name] / MIB:.1f} MiB", late[name] - before <= MOST_GROWTH)
    return judge.exit_code


if __name__ == "__main__":
    sys.exit(main())
