"""Forecasts published training runs of language models in bf16 on their own layouts, and compares the steps' times.

The runs are the rows of a CSV file, with a model's sizes, its GPUs, its layout and `step_s`.
"""

import argparse
import csv
import json
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from running import Verdicts, meshwright, settings

MOST_MEDIAN_ERROR, MOST_ERROR = 0.1, 0.2
# By a part of the name of the GPU. The first that matches holds.
CLUSTERS = {"500W": "h100-500w-8x8", "H100": "h100-8x8", "A100": "a100-80gb-16x8"}
RECOMPUTE = {"none": "never", "full": "always", "on": "always"}
DEGREES = {"data": "dp", "tensor": "tp", "pipeline": "pp", "context": "cp", "expert": "ep"}

Run = dict[str, str]


def train(run: Run) -> None:
    import torch
    from workloads import add_adapters, gpt, llama, mixture

    def sizes(*keys: str) -> list[int]:
        return [int(run[key]) for key in keys]

    batch = dict(zip(("vocabulary", "rows", "tokens"), sizes("vocabulary", "global_batch", "seq_len"), strict=True))
    has_experts = run["experts"] != "0"
    with torch.device("mesh"):
        if has_experts:  # Autocast leaves grouped matmuls as they are.
            torch.set_default_dtype(torch.bfloat16)
            shape = sizes("layers", "width", "mlp_width", "experts", "active_experts", "heads", "kv_heads", "head_size")
            workload = mixture(*shape, **batch)
        elif run["family"].startswith("gpt"):
            workload = gpt(*sizes("layers", "width", "heads"), **batch)
        else:
            workload = llama(*sizes("layers", "width", "mlp_width", "heads", "kv_heads"), **batch)
        if adapters := re.search(r"LoRA rank (\d+)", run["notes"]):
            # Such runs keep their frozen weights in bf16.
            add_adapters(workload.model.bfloat16(), int(adapters[1]))
    optimizer = workload.optimizer(each for each in workload.model.parameters() if each.requires_grad)
    while True:
        optimizer.zero_grad()
        with torch.autocast("mesh", torch.bfloat16, enabled=not has_experts):
            loss = workload.loss(workload.model, *(tensor.to("mesh") for tensor in workload.batch()))
        loss.backward()
        optimizer.step()


def forecast(run: Run) -> float:
    pins: dict[str, object] = {pin: run[column] for pin, column in DEGREES.items()}
    if run["accumulation"]:
        pins["micro_batches"] = run["accumulation"]
    if run["sharding"] in ("ZeRO-3", "FSDP2"):
        pins["zero"] = 3
    if run["pp"] != "1":
        pins["schedule"] = "1f1b" if run["virtual_stages"] in ("", "1") else "interleaved"
    cluster = next(name for part, name in CLUSTERS.items() if part in run["gpu"])
    recompute = RECOMPUTE.get(run["activation_checkpointing"], "auto")
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder) / "report.json"
        nodes, each = divmod(int(run["gpus"]), 8)
        where = "--cluster", cluster, "--nodes", nodes or 1, "--devices-per-node", each or 8, "--report", report
        options = *where, *settings(pins), "--set", f"memory.recompute={recompute}"
        command = meshwright("plan", *options, __file__, "--train", json.dumps(run))
        subprocess.run(command, check=True, capture_output=True)
        return float(json.loads(report.read_text())["plans"][-1]["predicted_seconds"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, nargs="?")
    parser.add_argument("--only", nargs="+", metavar="ID")
    parser.add_argument("--train", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.train:
        train(args.train)
    if not args.runs:
        parser.error("name the file of runs")
    with args.runs.open(newline="", encoding="utf-8-sig") as file:
        runs = [run for run in csv.DictReader(file) if run["precision"].startswith("bf16") and run["seq_len"]]
    errors = []
    for run in runs:
        if args.only is None or run["id"] in args.only:
            seconds = forecast(run)
            errors.append(seconds / float(run["step_s"]) - 1)
            print(f"{run['id']}: {seconds:.2f} s against {run['step_s']}, or {errors[-1]:+.0%}", flush=True)
    judge, (median, worst) = Verdicts(), (pick(map(abs, errors)) for pick in (statistics.median, max))
    judge(f"off by {median:.0%} in the median (at most {MOST_MEDIAN_ERROR:.0%})", median <= MOST_MEDIAN_ERROR)
    judge(f"off by {worst:.0%} at worst (at most {MOST_ERROR:.0%})", worst <= MOST_ERROR)
    return judge.exit_code


if __name__ == "__main__":
    sys.exit(main())
