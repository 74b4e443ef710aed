"""Times one GPU worker against eager PyTorch and torch.compile on the same GPU. Exits 1 if it misses a target.

Meshwright and `eager` run the same script. `tuned` and `compiled` also get fused optimizers and channels-last.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from running import BENCH, MIB, Steps, Verdicts, train

CASES = {
    "gpt2-bf16": "--model gpt2 --rows 16 --tokens 1024 --autocast",
    "gpt2-fp32": "--model gpt2 --rows 4 --tokens 512",
    "llama-400m-bf16": "--model llama-400m --rows 8 --tokens 1024 --autocast",
    "llama-1b-bf16": "--model llama-1b --rows 4 --tokens 2048 --autocast",
    "llama-20m-bf16": "--model llama --autocast",
    "resnet50-bf16": "--model resnet50 --rows 128 --autocast",
    "resnet50-fp32": "--model resnet50 --rows 32",
}
PEERS = {"eager": [], "tuned": ["--tuned"], "compiled": ["--tuned", "--compile"]}
TARGETS = {"eager": 1, "compiled": 1.15}
WARM_UP_STEPS = 8
# Dropout draws differ, and 16 bits round coarsely.
LOSS_TOLERANCE = 0.03


def run_alone(*args: object) -> Steps:
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "steps.json"
        subprocess.run([sys.executable, BENCH / "train.py", output, *map(str, args)], check=True)
        return list(json.loads(output.read_text()))


def step_seconds(steps: Steps) -> float:
    """The mean, as a worker gives the loss before its step has ended."""
    return (steps[-1]["ended_at"] - steps[WARM_UP_STEPS]["ended_at"]) / (len(steps) - 1 - WARM_UP_STEPS)


def describe(name: str, steps: Steps, peak_bytes: float) -> None:
    times = f"{step_seconds(steps) * 1e3:7.1f} ms a step, the first in {steps[0]['seconds']:5.1f} s"
    print(f"  {name:<10} {times}, {peak_bytes / MIB:6.0f} MiB", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--steps", type=int, default=40)
    args = parser.parse_args()
    if args.steps < WARM_UP_STEPS + 2:
        parser.error(f"--steps must be at least {WARM_UP_STEPS + 2}")
    if args.peers and not torch.cuda.is_available():
        parser.error("there is no GPU")
    print(f"PyTorch {torch.__version__}", *([torch.cuda.get_device_name()] if args.peers else []), sep=", ")

    judge = Verdicts()
    for case in args.cases:
        print(case)
        words = *CASES[case].split(), "--steps", args.steps
        ours, report = train(["--devices-per-node", "1", "--set", "cluster.device=cuda"], *words)
        describe("Meshwright", ours, report["ranks"][0]["peak_bytes"])
        for peer in args.peers:
            theirs = run_alone(*words, *PEERS[peer])
            describe(peer, theirs, theirs[-1]["peak_device_bytes"])
            if not abs(ours[-1]["loss"] - theirs[-1]["loss"]) <= LOSS_TOLERANCE * theirs[-1]["loss"]:
                judge(f"the same training: the last losses are {ours[-1]['loss']} and {theirs[-1]['loss']}", False)
            if peer in TARGETS:
                ratio = step_seconds(theirs) / step_seconds(ours)
                judge(f"{ratio:.2f}x {peer} (at least {TARGETS[peer]})", ratio >= TARGETS[peer])
    return judge.exit_code


if __name__ == "__main__":
    sys.exit(main())
