"""Runs PyTorch's op samples under random plans on 3 ranks, and prints what became of the ops."""

import argparse
import itertools
import json
import os
import tempfile
from pathlib import Path

from jobs import ROOT, launch

ALL_SAMPLES = 10**6
VARIANTS = "float32", "float64", "bfloat16", "float16", "int64", "channels_last"


def sweep(cases, most_samples=ALL_SAMPLES, first_seed=0, run=launch):
    """By case: its outcome, and what it ran whole for want of a rule. Each job goes on where the last ended."""
    entries, unsplit = {}, set()
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
    with tempfile.NamedTemporaryFile("r") as log:
        for seed in itertools.count(first_seed):
            options = "--devices-per-node", 3, "--set", f"parallel.random_plan={seed}"
            script = Path(__file__).with_name("op_samples.py")
            outcome = run(*options, script, log.name, most_samples, *cases, env=environment)
            found = {entry["name"]: entry for entry in map(json.loads, log.readlines())}
            if not found:
                outcome.succeeded()
            entries |= found
            unsplit |= {name.split("::")[1] for name in outcome.report["unsplit_ops"]}
            if outcome.code == 0:
                break
    for entry in entries.values():
        entry["unsplit"] = sorted(unsplit.intersection(entry.get("ops", ())))
    return entries


def named(entries, *outcomes):
    return [name for name, entry in entries.items() if entry["outcome"] in outcomes]


def of_variant(entries, variant):
    return {
        name: each for name, each in entries.items() if name.endswith(f"/{variant}") and each["outcome"] != "no samples"
    }


def print_counts(entries, variants):
    for variant in variants:
        own = of_variant(entries, variant)
        samples, on_workers = sum(entry.get("samples", 0) for entry in own.values()), named(own, "workers")
        whole = sum(bool(own[name]["unsplit"]) for name in on_workers)
        print(
            f"{variant}: {len(own)} ops, {samples} samples that agree, {len(on_workers)} ops that run on the workers,"
        )
        print(f"  of which {whole} lack a rule somewhere")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="ops, such as nn.functional.relu; all by default")
    parser.add_argument("--variant", action="append", choices=VARIANTS, help="repeatable; all by default")
    parser.add_argument("--samples", type=int, default=ALL_SAMPLES, help="the most to take of each op")
    parser.add_argument("--seed", type=int, default=0, help="of the random plans")
    args = parser.parse_args()
    variants = args.variant or VARIANTS
    entries = sweep(
        [f"{name}/{variant}" for variant in variants for name in args.names or [1]], args.samples, args.seed
    )
    for name in named(entries, "wrong", "failed", "refused"):
        print(f"{entries[name]['outcome']}: {name}: {entries[name]['detail'][:600]}\n")
    whole = [name for name in named(entries, "workers") if entries[name]["unsplit"]]
    print("in the script's process:", *named(entries, "host"))
    print("with an op that has no rule:", *(f"{name} ({', '.join(entries[name]['unsplit'])})" for name in whole))
    print_counts(entries, variants)
    return bool(named(entries, "wrong", "failed"))


if __name__ == "__main__":
    raise SystemExit(main())
