"""Measures how long a steady GPT-2 124M step spends recording the model, with and without torch.compile.

That is the script's time in the forward and backward passes, Dynamo's guards included. It does not depend on the size
of the batch, so a small one keeps the workers' part short.
"""

import json
import statistics
import subprocess
import sys
import time

from running import WARM_UP_STEPS, Verdicts, cpu_name, meshwright

STEPS = 15
TARGET_MS = 3


def measure() -> None:
    """Runs under `meshwright launch`, and prints each step's milliseconds in the two passes."""
    import torch
    from workloads import gpt2

    workload = gpt2(rows=2, tokens=16)
    model = workload.model.to("mesh")
    optimizer = workload.optimizer(model.parameters())
    times: dict[str, list[tuple[float, float]]] = {}
    for name, call in (("eager", model), ("compiled", torch.compile(model))):
        for _ in range(WARM_UP_STEPS + STEPS):
            ids = workload.batch()[0].to("mesh")
            optimizer.zero_grad()
            start = time.perf_counter()
            loss = workload.loss(call, ids)
            middle = time.perf_counter()
            loss.backward()
            times.setdefault(name, []).append((1e3 * (middle - start), 1e3 * (time.perf_counter() - middle)))
            optimizer.step()
            loss.item()
    print(json.dumps(times))


def main() -> int:
    command = meshwright("launch", "--set", "cluster.threads_per_device=1", __file__, "--launched")
    times = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    print(f"GPT-2 124M on {cpu_name()}, medians of {STEPS} steps")
    totals = {}
    for name, steps in times.items():
        forward, backward = map(statistics.median, zip(*steps[WARM_UP_STEPS:], strict=True))
        totals[name] = statistics.median(map(sum, steps[WARM_UP_STEPS:]))
        print(f"  {name:8} forward {forward:5.2f} ms, backward {backward:5.2f} ms, both {totals[name]:5.2f} ms")
    verdict = Verdicts()
    verdict(f"a compiled step records the model in under {TARGET_MS} ms", totals["compiled"] < TARGET_MS)
    return verdict.exit_code


if __name__ == "__main__":
    if "--launched" in sys.argv:
        measure()
    else:
        sys.exit(main())
