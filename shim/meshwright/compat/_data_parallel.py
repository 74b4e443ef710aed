"""`nn.DataParallel` as a pass-through: the planner divides the batch, among all of the cluster's devices."""

import functools
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from meshwright._patches import assign
from meshwright.device._cuda import is_on

_DEVICE = torch.device("mesh", 0)


def install() -> None:
    real_init, real_forward = nn.DataParallel.__init__, nn.DataParallel.forward
    real_function = nn.parallel.data_parallel

    @functools.wraps(real_init)
    def init(
        self: nn.DataParallel[nn.Module],
        module: nn.Module,
        device_ids: Any = None,  # noqa: ANN401
        output_device: Any = None,  # noqa: ANN401
        dim: int = 0,
    ) -> None:
        if _means_local_gpus():
            real_init(self, module, device_ids, output_device, dim)
            return
        super(nn.DataParallel, self).__init__()
        self.module, self.dim = module.to(_DEVICE), dim
        self.device_ids, self.output_device, self.src_device_obj = [0], 0, _DEVICE

    @functools.wraps(real_forward)
    def forward(self: nn.DataParallel[nn.Module], *inputs: object, **kwargs: object) -> object:
        if self.device_ids and self.src_device_obj.type == "mesh":
            return _call(self.module, inputs, kwargs)
        return real_forward(self, *inputs, **kwargs)

    @functools.wraps(real_function)
    def function(
        module: nn.Module,
        inputs: object,
        device_ids: Any = None,  # noqa: ANN401
        output_device: Any = None,  # noqa: ANN401
        dim: int = 0,
        module_kwargs: dict[str, object] | None = None,
    ) -> object:
        if _means_local_gpus():
            return real_function(module, inputs, device_ids, output_device, dim, module_kwargs)
        given = inputs if isinstance(inputs, tuple) else (() if inputs is None else (inputs,))
        return _call(module, given, module_kwargs or {})

    for owner, name, ours in (
        (nn.DataParallel, "__init__", init),
        (nn.DataParallel, "forward", forward),
        (nn.parallel, "data_parallel", function),
    ):
        assign(owner, name, ours)


def _means_local_gpus() -> bool:
    return not is_on() and torch.cuda.is_available()


def _call(module: nn.Module, inputs: tuple[object, ...], kwargs: dict[str, object]) -> object:
    """Scripts count on DataParallel to move their inputs."""
    inputs, kwargs = tree_map_only(torch.Tensor, lambda tensor: tensor.to(_DEVICE), (inputs, kwargs))
    return module(*inputs, **kwargs)
