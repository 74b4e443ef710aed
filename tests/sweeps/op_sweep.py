"""Runs PyTorch's float32 op samples under random plans on 3 ranks, and prints what became of the ops."""

import argparse
import itertools
import json
import os
import tempfile
from pathlib import Path

from jobs import ROOT, launch

ALL_SAMPLES = 10**6


def sweep(names=(), most_samples=ALL_SAMPLES, every=1, first_seed=0):
    """By op: its outcome, and what it ran whole for want of a rule. Each job goes on where the last ended."""
    entries, unsplit = {}, set()
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
    with tempfile.NamedTemporaryFile("r") as log:
        for seed in itertools.count(first_seed):
            options = "--devices-per-node", 3, "--set", f"parallel.random_plan={seed}"
            script = Path(__file__).with_name("op_samples.py")
            outcome = launch(*options, script, log.name, most_samples, every, *names, env=environment)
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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="ops, such as nn.functional.relu; all by default")
    parser.add_argument("--samples", type=int, default=ALL_SAMPLES, help="the most to take of each op")
    parser.add_argument("--seed", type=int, default=0, help="of the random plans")
    args = parser.parse_args()
    entries = sweep(args.names, args.samples, first_seed=args.seed)
    for name in named(entries, "wrong", "failed", "refused"):
        print(f"{entries[name]['outcome']}: {name}: {entries[name]['detail'][:600]}\n")
    on_workers = named(entries, "workers")
    whole = [name for name in on_workers if entries[name]["unsplit"]]
    print("in the script's process:", *named(entries, "host"))
    print("with an op that has no rule:", *(f"{name} ({', '.join(entries[name]['unsplit'])})" for name in whole))
    print(f"{len(entries)} ops, {sum(entry.get('samples', 0) for entry in entries.values())} samples that agree")
    for what, count in (
        ("run on the workers", len(on_workers)),
        ("have rules throughout", len(on_workers) - len(whole)),
    ):
        print(f"{count} ({count / len(entries):.1%}) {what}")
    return bool(named(entries, "wrong", "failed"))


if __name__ == "__main__":
    raise SystemExit(main())
