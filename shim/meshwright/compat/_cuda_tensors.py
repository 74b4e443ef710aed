"""The CUDA stand-in for tensors: whatever takes a device, `.cuda()`, `is_cuda`, the legacy types, and autocast."""

import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import torch
from torch._C import TensorBase

from meshwright._imports import when_imported
from meshwright._patch_table import LEGACY_TYPES, TAKE_A_DEVICE
from meshwright._uncompiled import never_compile
from meshwright.compat._cuda_names import PORTABLE_LIBRARIES
from meshwright.device._cuda import replace, swap, translate


def install() -> None:
    torch.ops.meshwright.equate_cuda_with_mesh()
    for path in TAKE_A_DEVICE.names.split():
        torch.ops.meshwright.redirect_cuda(f"{TAKE_A_DEVICE.module}:{path}")
    swap(torch.Tensor, "cuda", _cuda)
    swap(torch.Tensor, "is_cuda", property(_is_cuda))
    never_compile(_is_cuda)  # Code that Dynamo skips asks too, and the answer depends on the real frames.
    when_imported("torch._dynamo.variables.tensor", _trace_is_cuda)
    _install_legacy_types()
    _install_autocast()


def _cuda(
    self: torch.Tensor,
    device: torch.device | str | int | None = None,
    non_blocking: bool = False,
    *,
    memory_format: torch.memory_format = torch.preserve_format,
) -> torch.Tensor:
    target = torch.device(0 if device is None else translate(device))
    if target.type != "mesh":
        raise RuntimeError("Invalid device, must be cuda device")
    return self.to(target, non_blocking=non_blocking, memory_format=memory_format)


def _sees_cuda(device: torch.device, caller_globals: Mapping[str, object]) -> bool:
    package = str(caller_globals.get("__name__")).partition(".")[0]
    return device.type == "cuda" or (device.type == "mesh" and package not in PORTABLE_LIBRARIES)


def _is_cuda(self: torch.Tensor) -> bool:
    caller = sys._getframe(1)
    if caller.f_code.co_name == "is_cuda":  # Such as PackedSequence's, which only passes the question on.
        caller = caller.f_back or caller
    return _sees_cuda(self.device, caller.f_globals)


def _trace_is_cuda(module: ModuleType) -> None:
    """Dynamo answers by itself, and compiled code must take the branch that eager code takes."""

    def is_cuda(self: Any, tx: Any) -> object:  # noqa: ANN401
        known = self.device is not None
        return module.VariableTracker.build(tx, _sees_cuda(self.device, tx.f_globals)) if known else None

    replace(module.TensorVariable, "method_attr_is_cuda", is_cuda)


class _LegacyType(type):
    """The class of `torch.cuda.FloatTensor` and its like."""

    dtype: torch.dtype
    is_cuda, is_sparse, layout = True, False, torch.strided

    def __call__(cls, *args: object, device: torch.device | str | int | None = None) -> torch.Tensor:
        made: torch.Tensor = torch.empty(0, dtype=cls.dtype, device="mesh" if device is None else device).new(*args)
        return made

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch.Tensor) and instance.device.type == "mesh" and instance.dtype == cls.dtype


def _install_legacy_types() -> None:
    by_name = {}
    for name in LEGACY_TYPES.names.split():
        ours = _LegacyType(name, (), {"dtype": getattr(torch, name).dtype, "__module__": "torch.cuda"})
        by_name[f"torch.cuda.{name}"] = ours
        swap(torch.cuda, name, ours)

    def convert(self: torch.Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> object:  # noqa: ANN401
        legacy = by_name.get(dtype) if isinstance(dtype, str) else dtype
        if isinstance(legacy, _LegacyType):
            return self.to("mesh", legacy.dtype, *args, **kwargs)
        return TensorBase.type(self, dtype, *args, **kwargs)

    set_real_default, was_ours = torch._C._set_default_tensor_type, False

    def set_default(tensor_type: type) -> None:
        nonlocal was_ours
        is_ours = isinstance(tensor_type, _LegacyType)
        set_real_default(getattr(torch, tensor_type.__name__) if is_ours else tensor_type)
        if is_ours or was_ours:
            torch.set_default_device("mesh" if is_ours else None)
        was_ours = is_ours

    swap(torch.Tensor, "type", convert)
    replace(torch._C, "_set_default_tensor_type", set_default)


def _install_autocast() -> None:
    """`torch.autocast` keeps its state through these functions, so CUDA's becomes another name for the device's."""
    torch.ops.meshwright.redirect_cuda("torch._C:is_autocast_enabled", 1)
    torch.ops.meshwright.redirect_cuda("torch._C:set_autocast_enabled", 2)
    replace(torch, "get_autocast_gpu_dtype", lambda: torch.get_autocast_dtype("mesh"))
    replace(torch, "set_autocast_gpu_dtype", lambda dtype: torch.set_autocast_dtype("mesh", dtype))

    # These two compare a tensor's device type with the one that they were given.
    cast = torch.amp.autocast_mode._cast
    replace(torch.amp.autocast_mode, "_cast", lambda value, device, dtype: cast(value, translate(device), dtype))
    make_scaler = torch.amp.GradScaler.__init__

    def make_mesh_scaler(self: torch.amp.GradScaler, *args: Any, **kwargs: Any) -> None:  # noqa: ANN401
        make_scaler(self, *args, **kwargs)
        self._device = translate(self._device)

    replace(torch.amp.GradScaler, "__init__", make_mesh_scaler)
