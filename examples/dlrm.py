"""Trains a recommendation model with sparse embedding tables, on clicks that it makes up.

This is plain single-device PyTorch. Run it with `python dlrm.py`, or on two nodes with
`meshwright launch --nodes 2 dlrm.py`.
"""

import argparse
import itertools
import statistics
import time

import torch
import torch.nn.functional as F
from torch import nn

NUMBERS = 13  # A sample's dense features.


def perceptron(*widths: int) -> nn.Sequential:
    layers = [layer for pair in itertools.pairwise(widths) for layer in (nn.ReLU(), nn.Linear(*pair))]
    return nn.Sequential(*layers[1:])


class DLRM(nn.Module):
    def __init__(self, tables: int, rows: int, width: int) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.EmbeddingBag(rows, width, mode="sum", sparse=True) for _ in range(tables))
        for table in self.tables.parameters():
            nn.init.uniform_(table, -(rows**-0.5), rows**-0.5)
        self.bottom = perceptron(NUMBERS, 512, 256, width)
        self.top = perceptron(width + (tables + 1) ** 2, 512, 256, 1)

    def forward(self, numbers: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        dense = self.bottom(numbers)
        features = torch.stack([dense, *(table(bags) for table, bags in zip(self.tables, ids, strict=True))], 1)
        scores: torch.Tensor = self.top(torch.cat([dense, (features @ features.mT).flatten(1)], 1))
        return scores.squeeze(1)


def made_up_clicks(tables: int, rows: int, batch: int, skew: float) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """An id's frequency falls with its rank, as in real logs. A click depends on one number and one id."""
    numbers = torch.randn(batch, NUMBERS)
    ranks = (rows ** torch.rand(tables, batch, 1) ** skew).long() - 1
    odds = numbers[:, 0] + 4 * (ranks[0, :, 0] % 2) - 2
    return numbers, ranks * 7919 % rows, torch.bernoulli(odds.sigmoid())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch", type=int, default=4096)
    parser.add_argument("--tables", type=int, default=26)
    parser.add_argument("--rows", type=int, default=20_000, help="in each table")
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--skew", type=float, default=1, help="above 1, the frequent ids are more frequent still")
    args = parser.parse_args()

    torch.manual_seed(0)
    torch.sparse.check_sparse_tensor_invariants.disable()
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    with device:
        model = DLRM(args.tables, args.rows, args.width)
    optimizer = torch.optim.Adagrad(model.parameters(), 0.01, initial_accumulator_value=1e-6)
    print(f"training {sum(p.numel() for p in model.parameters()):,} weights, on {device}")
    batches = [made_up_clicks(args.tables, args.rows, args.batch, args.skew) for _ in range(args.steps)]
    seconds = []
    for step, batch in enumerate(batches, 1):
        start = time.perf_counter()
        numbers, ids, clicks = (part.to(device) for part in batch)
        optimizer.zero_grad()
        loss = F.binary_cross_entropy_with_logits(model(numbers, ids), clicks)
        loss.backward()
        optimizer.step()
        value = loss.item()
        seconds.append(time.perf_counter() - start)
        if step in (1, args.steps) or step % 20 == 0:
            print(f"step {step:4}  loss {value:.3f}", flush=True)
    print(f"a step takes {statistics.median(seconds) * 1e3:.1f} ms")


if __name__ == "__main__":
    main()
