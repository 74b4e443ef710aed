"""Sends batches to the device as fast as it takes them, and writes the bytes per second as JSON."""

import json
import sys
import time
from pathlib import Path

import torch

BATCH_SHAPE = (32, 3, 224, 224)
WARM_UP, BATCHES = 5, 60


def main() -> None:
    device = torch.accelerator.current_accelerator()
    batch = torch.randn(BATCH_SHAPE)
    weight = torch.ones(BATCH_SHAPE[1], device=device, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=1e-9)

    def train(batches: int) -> None:
        """The least step that needs every byte of its batch."""
        for _ in range(batches):
            optimizer.zero_grad()
            (batch.to(device).sum((0, 2, 3)) @ weight).backward()
            optimizer.step()
        torch.accelerator.synchronize()

    train(WARM_UP)
    start = time.perf_counter()
    train(BATCHES)
    Path(sys.argv[1]).write_text(json.dumps(BATCHES * batch.nbytes / (time.perf_counter() - start)))


if __name__ == "__main__":
    main()
