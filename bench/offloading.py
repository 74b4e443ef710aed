"""Times jobs that offload, beside the same jobs with all their memory."""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from planning import GPU_BYTES
from running import BENCH, MIB, WORKERS, Verdicts, cpu_name, meshwright, steady, train

ALL_ROWS = 1 << 24  # Of width 64, so 4 GiB.


def limited(mib: int) -> list[str]:
    return [f"--set=memory.limit={mib}MiB", "--set=memory.offload=auto"]


def most(report: dict[str, Any], key: str) -> float:
    return float(max(rank[key] for rank in report["ranks"]))


def recommend(tables: int, options: list[str]) -> tuple[float, dict[str, Any]]:
    sizes = f"--tables={tables}", f"--rows={ALL_ROWS // tables}", "--steps=150", "--skew=3"
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder) / "report.json"
        launch = meshwright("launch", "--nodes", WORKERS, "--set=cluster.threads_per_device=1", "--report", report)
        text = subprocess.check_output([*launch, *options, BENCH.parent / "examples" / "dlrm.py", *sizes], text=True)
        return float(re.findall(r"a step takes (\S+) ms", text)[0]), json.loads(report.read_text())


def tables(judge: Verdicts) -> None:
    for count in 1, 26:
        print(f"4 GiB in {count} of the DLRM's tables, with as much of Adagrad's state, on two workers of 512 MiB")
        (ours, report), (free, _) = recommend(count, limited(512)), recommend(count, [])
        resident, hits = most(report, "peak_rss_bytes") / MIB, most(report, "cache_hit_rate")
        judge(f"{resident:.0f} MiB resident (under 862)", resident < 512 + 350)
        judge(f"{ours:.0f} ms against {free:.0f}, or {free / ours:.0%} (70%), at {hits:.0%} hits", free >= 0.7 * ours)


def llama(judge: Verdicts) -> None:
    print("A Llama with 2.5 GiB of weights, gradients and Adam's state, on one worker of 768 MiB, at 4,096 tokens")
    options = ["--set=cluster.threads_per_device=2", "--show-plan"]
    (ours, report), (free, _) = (
        train(options + more, "--model=llama-170m", "--steps=9", "--on-device") for more in (limited(768), [])
    )
    apart = max(abs(a["loss"] / b["loss"] - 1) for a, b in zip(ours, free, strict=True))
    judge(f"the losses are {apart:.0e} apart (1e-5)", apart < 1e-5)
    peak, resident = (most(report, key) / MIB for key in ("peak_bytes", "peak_rss_bytes"))
    judge(f"{peak:.0f} MiB at the peak (768), and {resident:.0f} resident", peak <= 768)
    slow, fast = (steady([steps], "seconds") for steps in (ours, free))
    judge(f"{slow:.1f} s against {fast:.1f}, or {fast / slow:.0%} of the speed (80%)", fast >= 0.8 * slow)


def forecast(judge: Verdicts) -> None:
    print("Llama 8B with AdamW and 2 x 2,048 tokens, planned for one H100", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder) / "report.json"
        options = "--cluster=h100-1x8", "--devices-per-node=1", "--set=memory.offload=auto", "--report", report
        subprocess.run(meshwright("plan", *options, BENCH / "large.py", "llama-8b", "--bf16", "--rows=2"), check=True)
        plan = json.loads(report.read_text())["plans"][-1]
    peak, rate = plan["predicted_peak_bytes"], 2 * 2048 / plan["predicted_seconds"]
    judge(f"{peak / 1e9:.0f} GB on the GPU (80), at a forecast {rate:,.0f} tokens a second", peak <= GPU_BYTES)


def main() -> int:
    parts = {"tables": tables, "llama": llama, "forecast": forecast}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    print(cpu_name())
    judge = Verdicts()
    for name in [only] if only else parts:
        parts[name](judge)
    return judge.exit_code


if __name__ == "__main__":
    sys.exit(main())
