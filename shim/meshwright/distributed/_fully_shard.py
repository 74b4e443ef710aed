"""FSDP2 in a world of one. Parameters become DTensors, as scripts expect, and nothing is gathered or flattened."""

import functools
import sys
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.utils.weak import WeakIdKeyDictionary

from meshwright._patches import assign, wrapped
from meshwright._tensors import local_of
from meshwright._uncompiled import outside_graphs
from meshwright.distributed._unit import Place, Precision, Unit

# So that a parameter which two units share stays one.
_HEIRS = WeakIdKeyDictionary()


def install() -> None:
    for name, ours in {
        "fully_shard": wrapped(fsdp.fully_shard, lambda _, *args, **kwargs: _fully_shard(*args, **kwargs)),
        "register_fsdp_forward_method": _register_forward_method,
        "share_comm_ctx": lambda modules: None,
    }.items():
        for module in (fsdp, sys.modules["torch.distributed.fsdp._fully_shard"]):
            assign(module, name, ours)


def _fully_shard(
    module: nn.Module | list[nn.Module],
    *,
    mesh: DeviceMesh | None = None,
    reshard_after_forward: bool | int | None = None,
    mp_policy: fsdp.MixedPrecisionPolicy | None = None,
    ignored_params: set[nn.Parameter] | None = None,
    **where_pieces_lie: object,
) -> object:
    roots = module if isinstance(module, list) else [module]
    if any(isinstance(root, fsdp.FSDPModule) for root in roots):
        raise AssertionError("fully_shard can only be applied to a module once")
    mesh, policy = mesh or DeviceMesh("mesh", [0]), mp_policy or fsdp.MixedPrecisionPolicy()
    device = torch.device(mesh.device_type)
    places: list[Place] = []
    for owner in dict.fromkeys(each for root in roots for each in _unclaimed(root)):
        weights = owner._parameters.items()
        places += [(owner, name) for name, each in weights if each is not None and each not in (ignored_params or ())]
        for buffer in owner.buffers(recurse=False):
            buffer.data = buffer if buffer.is_meta else buffer.to(device)
    specs = {place: each._spec for place in places if isinstance(each := getattr(*place), DTensor)}
    for owner, name in places:
        setattr(owner, name, _sharded(getattr(owner, name), mesh, device))

    inputs = policy.param_dtype if policy.cast_forward_inputs else None
    unit = Unit(places, specs, Precision(policy.param_dtype, inputs, policy.output_dtype), device)
    unit.outlasts_forward = None if reshard_after_forward is None else not reshard_after_forward
    for root in roots:
        unit.watch(root)
        root.register_forward_pre_hook(outside_graphs(lambda module, args: _reshard(module)), prepend=True)
        root.__class__ = _sharded_class(type(root))  # type: ignore[arg-type]
        vars(root).update(_unit=unit, _sharded_weights={})
    return module


def _unclaimed(module: nn.Module) -> Iterator[nn.Module]:
    yield module
    for child in module.children():
        if not isinstance(child, fsdp.FSDPModule):
            yield from _unclaimed(child)


def _sharded(weight: nn.Parameter, mesh: DeviceMesh, device: torch.device) -> nn.Parameter:
    if weight not in _HEIRS:
        local = local_of(weight).detach().to(None if weight.is_meta else device)
        placements = [*[Replicate()] * (mesh.ndim - 1), Shard(0) if weight.dim() else Replicate()]
        _HEIRS[weight] = nn.Parameter(DTensor.from_local(local, mesh, placements), weight.requires_grad)
    heir: nn.Parameter = _HEIRS[weight]
    return heir


class _Finished:
    def wait(self) -> None:
        pass


def _unshard(self: Any, async_op: bool = False) -> _Finished | None:  # noqa: ANN401
    """Unlike a forward pass, it shows the stand-ins in `parameters()` too."""
    self.reshard()
    self._unit.lend()
    for owner, name in self._unit.places:
        self._sharded_weights[owner, name], owner._parameters[name] = owner._parameters[name], getattr(owner, name)
    return _Finished() if async_op else None


def _reshard(self: Any) -> None:  # noqa: ANN401
    self._unit.take_back()
    while self._sharded_weights:
        (owner, name), weight = self._sharded_weights.popitem()
        owner._parameters[name] = weight


def _set_divisor(self: Any, factor: float) -> None:  # noqa: ANN401
    self._unit.gradient_divisor = factor


def _set_reshard_after_forward(self: nn.Module, reshard_after_forward: bool, recurse: bool = True) -> None:
    for module in self.modules() if recurse else [self]:
        if isinstance(module, fsdp.FSDPModule):
            vars(module)["_unit"].outlasts_forward = not reshard_after_forward


@functools.cache
def _sharded_class(plain: type[nn.Module]) -> type:
    def after_resharding(name: str) -> Callable[..., object]:
        def method(self: nn.Module, *args: object, **kwargs: object) -> object:
            _reshard(self)
            return getattr(plain, name)(self, *args, **kwargs)

        return method

    # All its other settings tune a communication that does not take place.
    tuning = [name for name in vars(fsdp.FSDPModule) if name.startswith(("set_", "_set_"))]
    methods: dict[str, object] = dict.fromkeys(tuning, lambda *args, **kwargs: None)
    methods |= {name: after_resharding(name) for name in ("_apply", "state_dict", "_load_from_state_dict")}
    methods |= {
        "unshard": _unshard,
        "reshard": _reshard,
        "reset_iter_state": _reshard,
        "finalize_backward": lambda self, async_op=False: _Finished() if async_op else None,
        "set_gradient_divide_factor": _set_divisor,
        "set_reduce_scatter_divide_factor": _set_divisor,
        "set_reshard_after_forward": _set_reshard_after_forward,
    }
    return type(f"FSDP{plain.__name__}", (fsdp.FSDPModule, plain), methods)


def _register_forward_method(module: nn.Module, method_name: str) -> None:
    if not isinstance(module, fsdp.FSDPModule):
        return
    plain, unit = getattr(module, method_name), vars(module)["_unit"]

    @functools.wraps(plain)
    def method(self: nn.Module, *args: object, **kwargs: object) -> object:
        output = None
        try:
            args, kwargs = unit.before_forward(self, args, kwargs)
            output = plain(*args, **kwargs)
        finally:
            output = unit.after_forward(self, args, output)
        return output

    setattr(module, method_name, MethodType(method, module))
