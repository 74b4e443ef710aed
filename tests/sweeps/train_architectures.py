"""Trains each architecture that is named for two steps, on the mesh and on the CPU. Prints how far apart they end.

Usage: train_architectures.py PRECISION NAME..., where the precision is "full" or "bfloat16".
"""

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


def distance(got, expected, order=torch.inf):
    """The norm of the difference, as a share of that of the expected numbers."""
    got, expected = (torch.cat([tensor.flatten().double() for tensor in part]) for part in (got, expected))
    return ((got - expected).norm(order) / expected.norm(order).clamp_min(1e-30)).item()


def distances(got, expected, order=torch.inf):
    return {part: distance(got[part], expected[part], order) for part in expected if expected[part]}


def compare(name, precision):
    torch.manual_seed(0)
    model, loss_of = ARCHITECTURES[name]()
    for module in model.train().modules():
        if isinstance(module, torch.nn.Dropout) or type(module).__name__ == "StochasticDepth":
            module.p = 0.0

    def result(device, dtype, inputs=None):
        return train(copy.deepcopy(model).to(dtype), loss_of, Maker(device, dtype=inputs or dtype))

    if precision == "full":
        dtype = torch.float32 if name in SINGLE_PRECISION else torch.float64
        return distances(result("mesh", dtype, torch.float64), result("cpu", dtype, torch.float64))
    # Two right answers in 16 bits can lie far apart, so each is measured against that in single precision. A ReLU
    # that rounding tips over changes a few elements by much, so the norm is over all of them.
    model.bfloat16()
    got, plain, exact = result("mesh", torch.bfloat16), result("cpu", torch.bfloat16), result("cpu", torch.float32)
    assert [[each.dtype for each in got[part]] for part in got] == [
        [each.dtype for each in plain[part]] for part in got
    ]
    theirs = distances(plain, exact, 2)
    return {
        part: ours / max(theirs[part], torch.finfo(torch.bfloat16).eps)
        for part, ours in distances(got, exact, 2).items()
    }


if __name__ == "__main__":
    for name in sys.argv[2:]:
        print(json.dumps({name: compare(name, sys.argv[1])}), flush=True)
