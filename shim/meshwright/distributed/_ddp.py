"""`DistributedDataParallel` as a pass-through. Its buckets would join gradients that the planner keeps apart."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Joinable, JoinHook
from torch.distributed.utils import _to_kwargs
from torch.nn.parallel import DistributedDataParallel

from meshwright._patch_table import DDP_WITHOUT_EFFECT
from meshwright._patches import assign, targets, wrap
from meshwright.distributed._group import refuse_ranks

DEVICE = torch.device("mesh", 0)


def install() -> None:
    wrap(DistributedDataParallel, "__init__", _init)
    for owner, name, _ in targets(DDP_WITHOUT_EFFECT):
        assign(owner, name, lambda *args, **kwargs: None)
    for name, ours in {
        "forward": _forward,
        "train": nn.Module.train,
        "join_hook": lambda self, **options: JoinHook(),
        "_get_ddp_logging_data": lambda self: {},
        "__getstate__": lambda self: vars(self) | {"process_group": None},
        "__setstate__": _set_state,
    }.items():
        assign(DistributedDataParallel, name, ours)


def _init(plain: Callable[..., None], self: Any, *args: object, **kwargs: object) -> None:  # noqa: ANN401
    bound = inspect.signature(plain).bind(self, *args, **kwargs)
    bound.apply_defaults()
    given = bound.arguments
    if len(given["device_ids"] or ()) > 1:
        refuse_ranks(f"The script gives DistributedDataParallel the devices {given['device_ids']}")
    if given["mixed_precision"] is not None:
        raise NotImplementedError("DistributedDataParallel's mixed_precision is not supported. Use torch.autocast.")
    nn.Module.__init__(self)
    Joinable.__init__(self)
    self.process_group = given["process_group"] or dist.distributed_c10d._get_default_group()
    self.module = given["module"]
    self.device = next((weight.device for weight in self.module.parameters()), DEVICE)
    self.device_type = self.device.type
    self.device_ids, self.output_device = ([0], 0) if given["device_ids"] else (None, None)
    for name in ("dim", "device_mesh", "find_unused_parameters", "gradient_as_bucket_view", "static_graph"):
        setattr(self, name, given[name])
    self.require_backward_grad_sync = self.require_forward_param_sync = True
    self.broadcast_buffers = self._has_rebuilt_buckets = False
    self.parameters_to_ignore = set(getattr(self.module, "_ddp_params_and_buffers_to_ignore", ()))
    self.reducer = self.logger = _Idle()


class _Idle:
    """Libraries call the reducer and the logger themselves."""

    def __getattr__(self, name: str) -> Callable[..., None]:
        if name.startswith("__"):
            raise AttributeError(name)
        return lambda *args, **kwargs: None


def _forward(self: DistributedDataParallel, *inputs: object, **kwargs: object) -> object:
    if self.device_ids and (inputs or kwargs):
        (inputs,), (kwargs,) = _to_kwargs(inputs, kwargs, self.device, False)
    return self.module(*inputs, **kwargs)


def _set_state(self: DistributedDataParallel, state: dict[str, object]) -> None:
    nn.Module.__setstate__(self, state | {"process_group": dist.group.WORLD})
