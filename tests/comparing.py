"""Runs one function on the CPU and on the mesh, from inside a launched script."""

import torch
from torch.utils._pytree import tree_map


class Maker:
    """Gives the same tensors on whichever device."""

    def __init__(self, device, seed=0, dtype=torch.float64):
        self.device, self.dtype, self.leaves = device, dtype, []
        self.generator = torch.Generator().manual_seed(seed)

    def __call__(self, *shape, low=-2.0, high=2.0, dtype=None, grad=True):
        values = torch.rand(shape, generator=self.generator, dtype=torch.float64) * (high - low) + low
        tensor = values.to(self.device, dtype or self.dtype)
        if grad:
            self.leaves.append(tensor.requires_grad_())
        return tensor

    def data(self, *shape, **options):
        return self(*shape, grad=False, **options)

    def ints(self, high, *shape):
        return torch.randint(high, shape, generator=self.generator).to(self.device)

    def flags(self, *shape):
        return self.ints(2, *shape).bool()


def results_and_gradients(function, device):
    """The gradients are those of a random mix of all results."""
    make = Maker(device)
    results = function(make)
    results = [results] if isinstance(results, torch.Tensor) else list(results)
    roots = [result for result in results if isinstance(result, torch.Tensor) and result.requires_grad]
    if not roots:
        return results
    weights = [make.data(*root.shape, dtype=root.dtype) for root in roots]
    return results + list(torch.autograd.grad(roots, make.leaves, weights, allow_unused=True))


def on_host(nest):
    return tree_map(lambda item: item.detach().cpu() if isinstance(item, torch.Tensor) else item, nest)


def assert_same_as_eager(function, tolerance=1e-10):
    expected = on_host(results_and_gradients(function, "cpu"))
    got = results_and_gradients(function, "mesh")
    torch.accelerator.synchronize()
    torch.testing.assert_close(on_host(got), expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def has_gpus():
    return "CPU" not in torch.cuda.get_device_name()
