"""Measures the script's memory while it loads a 2 GiB model, takes a first step with it, and saves it.

Each figure is the process's peak resident memory during a phase, above what it held before it loaded the model.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from running import MIB, WORKERS, Verdicts, cpu_name, meshwright, settings

# By name: the type of the file's weights, and the layout. Another type than float32 is converted while it loads.
CASES: dict[str, tuple[str, dict[str, object]]] = {
    "mapped": ("float32", {"tensor": WORKERS}),
    "converted": ("bfloat16", {"data": WORKERS, "zero": 3}),
}


def status_mib(field: str) -> float:
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) / 1024


def write_models(folder: Path) -> None:
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 16384, "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 9}
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig.from_dict(sizes))
    model.to_empty(device="cpu")
    for weight in model.parameters():
        weight.data.copy_(torch.randn(weight.shape[-1]) / 50)
    for dtype, _ in CASES.values():
        model.to(getattr(torch, dtype)).save_pretrained(folder / dtype)


def measure(source: Path) -> None:
    import torch
    from transformers import LlamaForCausalLM

    torch.optim.SGD([torch.zeros(1)])  # The first optimizer imports much of PyTorch.
    figures, start = {}, status_mib("VmRSS")

    @contextmanager
    def phase(name: str) -> Iterator[None]:
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        before, began = status_mib("VmRSS"), time.perf_counter()
        yield
        figures[name] = before - start, status_mib("VmHWM") - start, time.perf_counter() - began

    with phase("from_pretrained"):
        model: torch.nn.Module = LlamaForCausalLM.from_pretrained(source, dtype=torch.float32)
    with phase("to('cuda')"):
        model.to("cuda")
    with phase("first step"):
        tokens = torch.arange(16).view(2, 8).cuda()
        model(tokens, labels=tokens).loss.backward()
        torch.optim.SGD(model.parameters(), 1e-3).step()
        model.zero_grad()
        torch.cuda.synchronize()
    with phase("torch.save"):
        torch.save(model.state_dict(), source / "saved.pt")
    with phase("torch.load"):
        torch.load(source / "saved.pt")
    (source / "saved.pt").unlink()
    sizes = [weight.nbytes / MIB for weight in model.parameters()]
    print(json.dumps({"model": sum(sizes), "largest": max(sizes), "phases": figures}))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--measure", type=Path, help=argparse.SUPPRESS)
    if source := parser.parse_args().measure:
        measure(source)
        return 0
    verdict = Verdicts()
    print(cpu_name())
    with tempfile.TemporaryDirectory() as folder:
        write_models(Path(folder))
        for name, (dtype, pins) in CASES.items():
            words = "--nodes", WORKERS, *settings(pins), __file__, "--measure", Path(folder) / dtype
            result = json.loads(subprocess.check_output(meshwright("launch", *words)))
            model, largest = result["model"], result["largest"]
            print(f"{name}, {pins}: {model:.0f} MiB of weights, the largest {largest:.0f} MiB")
            for phase, (before, peak, seconds) in result["phases"].items():
                print(f"  {phase:16} from {before:5.0f} MiB to a peak of {peak:5.0f} MiB, in {seconds:4.1f} s")
            _, moving, stepping, saving, _ = result["phases"].values()
            verdict("no second copy through the first step", max(moving[1], stepping[1]) < 1.15 * model)
            verdict("saving holds no more than 3 of the largest tensor", saving[1] - saving[0] < 3 * largest)
    return verdict.exit_code


if __name__ == "__main__":
    sys.exit(main())
