"""offloaded_models.py NAME [FOLDER]: trains a model, and prints its losses and checksums.

With a folder it saves and loads a checkpoint halfway.
"""

import json
import sys
from functools import partial

import meshwright as mw
import torch
from torch import nn


def layers():
    """Its weights take 12 MiB, and so do its gradients and each of Adam's moments."""
    blocks = [nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Dropout(0.1), nn.Linear(512, 256)) for _ in range(12)]
    model = nn.Sequential(*(nn.Sequential(block, nn.LayerNorm(256)) for block in blocks))
    return model, torch.optim.AdamW(model.parameters(), eps=1e-3), lambda: torch.randn(96, 256, device="cpu")


def table(rows=400_000, batch=4096, device="mesh"):
    """It takes 49 MiB, and so does Adagrad's state. A few rows are most of what it is asked for."""
    model = nn.Sequential(nn.Embedding(rows, 32, sparse=True, device=device), nn.Linear(32, 4)).to("mesh")
    optimizer = torch.optim.Adagrad(model.parameters(), 0.1, initial_accumulator_value=0.01)
    return model, optimizer, lambda: (rows ** torch.rand(batch, device="cpu")).long() * 7919 % rows


def same_wide_batch():
    model, optimizer, _ = table()
    return model, optimizer, lambda: torch.arange(30_000, device="cpu") * 13


MODELS = {
    "layers": layers,
    "table": table,
    "uploaded_table": partial(table, device="cpu"),
    "same_wide_batch": same_wide_batch,
}


def train(name, folder=None):
    torch.manual_seed(0)
    with torch.device("mesh"):
        model, optimizer, batch = MODELS[name]()
    figures = []
    for step in range(8):
        optimizer.zero_grad()
        loss = model(batch().to("mesh")).sub(1).square().mean()
        loss.backward()
        optimizer.step()
        figures.append(loss.item())
        if folder and step == 3:
            mw.save({"model": model, "optimizer": optimizer}, folder)
            model(batch_of_ones(name)).sum().backward()
            optimizer.step()
            mw.load({"model": model, "optimizer": optimizer}, folder)
    return figures + [weight.detach().cpu().double().square().sum().item() for weight in model.parameters()]


def batch_of_ones(name):
    return torch.ones(96, 256, device="mesh") if name == "layers" else torch.arange(4096, device="mesh")


if __name__ == "__main__":
    torch.sparse.check_sparse_tensor_invariants.disable()
    print(json.dumps(train(*sys.argv[1:])))
    print(mw.last_plan().summary, file=sys.stderr)
