"""Trains each architecture that is named for two steps, on the mesh and on the CPU. Prints how far apart they end."""

import copy
import json
import sys

import torch
from architectures import ARCHITECTURES, SINGLE_PRECISION
from comparing import Maker, on_host


def train(model, loss_of, make):
    optimizer = torch.optim.SGD(model.to(make.device).parameters(), 0.01, momentum=0.9)
    losses = []
    for _ in range(2):
        optimizer.zero_grad()
        losses.append(loss_of(model, make))
        losses[-1].backward()
        optimizer.step()
    gradients = [weight.grad for weight in model.parameters() if weight.grad is not None]
    state = {"weights": list(model.parameters()), "buffers": [b for b in model.buffers() if b.is_floating_point()]}
    return on_host({"losses": losses, "gradients": gradients} | state)


def distance(got, expected):
    """The largest difference, as a share of the largest number."""
    got, expected = (torch.cat([tensor.flatten().double() for tensor in part]) for part in (got, expected))
    return ((got - expected).abs().max() / expected.abs().max().clamp_min(1e-30)).item()


def compare(name):
    torch.manual_seed(0)
    model, loss_of = ARCHITECTURES[name]()
    model.to(torch.float32 if name in SINGLE_PRECISION else torch.float64).train()
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout) or type(module).__name__ == "StochasticDepth":
            module.p = 0.0
    got = train(copy.deepcopy(model), loss_of, Maker("mesh"))
    expected = train(model, loss_of, Maker("cpu"))
    return {part: distance(got[part], expected[part]) for part in expected if expected[part]}


if __name__ == "__main__":
    for name in sys.argv[1:]:
        print(json.dumps({name: compare(name)}), flush=True)
