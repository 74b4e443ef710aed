"""Trains a tiny model, and after each of the given steps prints the resident memory of the job's local processes."""

import json
import sys
from pathlib import Path

import psutil  # type: ignore[import-untyped]
import torch
from workloads import llama


def resident_bytes() -> dict[str, int]:
    launcher = psutil.Process().parent().parent()
    processes = [launcher, *launcher.children(recursive=True)]
    return {f"{Path(each.exe()).name} {each.pid}": each.memory_info().rss for each in processes}


def main() -> None:
    marks = [int(word) for word in sys.argv[1:]]
    workload = llama(layers=2, width=64, hidden=128, heads=4, groups=2, vocabulary=256, rows=4, tokens=32)
    model = workload.model.to("mesh")
    optimizer = workload.optimizer(model.parameters())
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, max(marks))
    for step in range(1, max(marks) + 1):
        optimizer.zero_grad()
        loss = workload.loss(model, *(tensor.to("mesh") for tensor in workload.batch()))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        loss.item()
        if step in marks:
            print(json.dumps(resident_bytes()))


if __name__ == "__main__":
    main()
