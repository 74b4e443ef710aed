"""Measures what passes through the script's process while it loads, saves and resumes a Llama, and how long saving and
loading take beside torch.distributed.checkpoint. The launcher and each node have a network namespace, so it needs root.
"""

import argparse
import contextlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from networks import star
from running import MIB, WORKERS, Verdicts, cpu_name, meshwright, settings

ROUNDS = 5
SETTLING_SECONDS = 10
SIZES = {"vocab_size": 16384, "hidden_size": 1024, "intermediate_size": 2816}
# The layers stay as many, since the script does hold their modules and their graph.
WIDTHS = {"model": 1, "four times as large": 2}


def status_mib(field: str) -> float:
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) / 1024


def seconds_of(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def write_model(folder: Path, width: int) -> float:
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    with torch.device("meta"):
        sizes = {name: width * size for name, size in SIZES.items()}
        model = LlamaForCausalLM(LlamaConfig.from_dict(sizes | {"num_hidden_layers": 10, "num_attention_heads": 16}))
    model.to_empty(device="cpu")
    for weight in model.parameters():
        weight.data.copy_(torch.randn(weight.shape[-1]) / 50)
    model.save_pretrained(folder)
    return sum(weight.nbytes for weight in model.parameters()) / MIB


def run_script(task: str, source: Path, saved: Path) -> None:
    """The growth counts from after the imports."""
    import meshwright as mw
    import torch
    from transformers import LlamaForCausalLM

    torch.optim.SGD([torch.zeros(1)])
    Path("/proc/self/clear_refs").write_text("5")
    start, times = status_mib("VmRSS"), dict[str, list[float]]()
    model = LlamaForCausalLM.from_pretrained(source, device_map="cuda")
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)

    def step() -> None:
        tokens = torch.arange(256).view(4, 64).cuda()
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()

    step()
    if task == "resume":
        mw.save(model, saved)
        mw.load(model, saved)
        step()
    if task == "time":  # The nodes are still copying the loaded weights to each other for recovery, on the same cores.
        time.sleep(SETTLING_SECONDS)
    # As the peer's, these rounds follow each other at once. Memory that has lain idle is slow on some virtual machines.
    for _ in range(ROUNDS if task == "time" else 0):
        shutil.rmtree(saved)
        times.setdefault("save", []).append(seconds_of(lambda: mw.save(model, saved)))
    for _ in range(ROUNDS if task == "time" else 0):
        times.setdefault("load", []).append(seconds_of(lambda: mw.load(model, saved)))
    for _ in range(ROUNDS if task == "time" else 0):
        mw.load(model, saved)
        times.setdefault("step after a load", []).append(seconds_of(step))
        times.setdefault("step", []).append(seconds_of(step))
        times.setdefault("held", []).append(seconds_of(lambda: mw.save(model, saved, wait=False)))
        times.setdefault("step beside a save", []).append(seconds_of(step))
    figures = {name: statistics.median(values) for name, values in times.items()}
    print(json.dumps(figures | {"growth": status_mib("VmHWM") - start}))


def run_peer(source: Path, saved: Path) -> None:
    import torch.distributed as dist
    import torch.distributed.checkpoint as checkpoint
    from torch.distributed.fsdp import fully_shard
    from transformers import LlamaForCausalLM

    dist.init_process_group("gloo")
    model = LlamaForCausalLM.from_pretrained(source)
    fully_shard(model)
    state = model.state_dict()
    times: dict[str, list[float]] = {"save": [], "load": []}
    for name, work in ("save", checkpoint.save), ("load", checkpoint.load):  # type: ignore[attr-defined]
        for _ in range(ROUNDS):
            if name == "save" and dist.get_rank() == 0:
                shutil.rmtree(saved)
            dist.barrier()
            start = time.perf_counter()
            work(state, checkpoint_id=saved)
            dist.barrier()
            times[name].append(time.perf_counter() - start)
    if dist.get_rank() == 0:
        print(json.dumps({name: statistics.median(values) for name, values in times.items()}))
    dist.destroy_process_group()


def launch(task: str, source: Path, shared: bool, zero: int = 3) -> dict[str, Any]:
    with contextlib.ExitStack() as cleanup:
        network = cleanup.enter_context(star(WORKERS, *[f"--data-root={source.parent}"] * shared))
        saved = cleanup.enter_context(tempfile.TemporaryDirectory(dir=source.parent))
        options = *network.options, *settings({"data": WORKERS, "zero": zero})
        words = meshwright("launch", *options, __file__, "--script", task, source, saved)
        figures: dict[str, Any] = json.loads(subprocess.check_output([*network.launcher, *words]))
        return figures | {"link": network.launcher_bytes() / MIB}


def time_peer(source: Path) -> dict[str, float]:
    torchrun = sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    with tempfile.TemporaryDirectory(dir=source.parent) as saved:
        words = *torchrun, f"--nproc-per-node={WORKERS}", __file__, "--script", "peer", source, saved
        environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
        figures: dict[str, float] = json.loads(subprocess.check_output(words, env=environment))
        return figures


def measure_bytes(source: Path, size: float, verdict: Verdicts) -> None:
    for task, shared, zero, most in ("resume", True, 3, 0.1), ("load", False, 0, 1.1), ("resume", False, 3, 3.3):
        figures = launch(task, source, shared, zero)
        what = f"{task}, {'a' if shared else 'no'} shared folder, zero {zero}"
        verdict(f"{what}: {figures['link']:.1f} MiB on the link, at most {most} models", figures["link"] < most * size)
        verdict(f"{what}: the script grows by {figures['growth']:.0f} MiB, at most 300", figures["growth"] < 300)


def measure_times(source: Path, verdict: Verdicts) -> None:
    ours, theirs = launch("time", source, True), time_peer(source)
    print("  " + ", ".join(f"{name} {ours[name]:.3f} s" for name in ours if name not in ("growth", "link")))
    verdict(f"wait=False holds the script for {ours['held'] / ours['step']:.2f} steps", ours["held"] < ours["step"])
    ours["load"] += max(ours["step after a load"] - ours["step"], 0)  # The move to where the plan wants the weights.
    for name, seconds in theirs.items():
        ratio = ours[name] / seconds
        verdict(f"a {name} takes {ratio:.2f} times the peer's {seconds:.3f} s, at most 1.25", ratio <= 1.25)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["bytes", "times"])
    parser.add_argument("--script", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.script:
        task, source, saved = args.script[0], *map(Path, args.script[1:])
        run_peer(source, saved) if task == "peer" else run_script(task, source, saved)
        return 0
    verdict = Verdicts()
    print(cpu_name())
    for name, width in list(WIDTHS.items())[: 1 if args.only == "times" else None]:
        with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
            source = Path(folder) / "model"
            size = write_model(source, width)
            print(f"{name}: {size:.0f} MiB", flush=True)
            if args.only != "times":
                measure_bytes(source, size, verdict)
            if args.only != "bytes" and name == "model":
                measure_times(source, verdict)
    return verdict.exit_code


if __name__ == "__main__":
    sys.exit(main())
