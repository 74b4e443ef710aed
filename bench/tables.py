"""Times examples/dlrm.py on two workers of one thread, beside plain PyTorch with sparse gradients on two threads."""

import os
import re
import subprocess
import sys

from running import BENCH, WORKERS, Verdicts, cpu_name, meshwright

ROWS = 322_640  # 26 tables of width 64 then take 2 GiB.
SCRIPT = str(BENCH.parent / "examples" / "dlrm.py"), "--steps=40"


def step_ms(command: list[str], rows: int, **environment: str) -> float:
    text = subprocess.check_output([*command, *SCRIPT, f"--rows={rows}"], text=True, env=os.environ | environment)
    return float(re.findall(r"a step takes (\S+) ms", text)[0])


def main() -> int:
    print(cpu_name())
    judge = Verdicts()
    launch = meshwright("launch", "--nodes", WORKERS, "--set", "cluster.threads_per_device=1")
    ours, small = (step_ms(launch, rows) for rows in (ROWS, ROWS // 10))
    plain = step_ms([sys.executable], ROWS, OMP_NUM_THREADS=str(WORKERS), CUDA_VISIBLE_DEVICES="")
    judge(f"{ours:.0f} ms against {plain:.0f}, or {plain / ours:.2f} times as fast (at least 1.5)", plain >= 1.5 * ours)
    judge(f"{ours / small:.2f} times the time of a tenth of the rows (at most 1.3)", ours <= 1.3 * small)
    return judge.exit_code


if __name__ == "__main__":
    sys.exit(main())
