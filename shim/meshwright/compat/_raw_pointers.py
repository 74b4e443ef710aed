"""Refuses, by name, what would take a mesh tensor's address. There is no memory behind it."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from meshwright._imports import when_imported
from meshwright._patches import assign
from meshwright.device._cuda import is_on, refusal, refuse, replace

_USE_OPS = "Write it with PyTorch's own ops, which the workers fuse."
_USE_A_COPY = "Pass a copy from tensor.cpu()."


class _NoInterface(NotImplementedError, AttributeError):
    """Array libraries probe every object with `hasattr`, which must answer no."""


def install() -> None:
    for owner, name in ((torch.Tensor, "__dlpack__"), (torch.utils.dlpack, "to_dlpack"), (torch, "to_dlpack")):
        _guard(owner, name, lambda _: "DLPack export", _USE_A_COPY)
    _guard_array_interface()
    when_imported("triton.runtime.jit", lambda module: _guard(module.JITFunction, "run", _triton_kernel, _USE_OPS))
    when_imported("triton.runtime.autotuner", lambda module: _guard(module.Autotuner, "run", _triton_kernel, _USE_OPS))
    when_imported(
        "triton.runtime.driver", lambda module: replace(module, "_create_driver", refusal("Triton", _USE_OPS))
    )
    when_imported("torch.utils.cpp_extension", _guard_extensions)


def _guard(owner: object, name: str, describe: Callable[[object], str], alternative: str) -> None:
    """`describe` names the call, given its first argument."""
    real = getattr(owner, name)

    @functools.wraps(real)
    def guarded(*args: object, **kwargs: object) -> object:
        given = (*args, *kwargs.values())
        if any(isinstance(value, torch.Tensor) and value.device.type == "mesh" for value in given):
            refuse(describe(given[0]), alternative)
        return real(*args, **kwargs)

    assign(owner, name, guarded)


def _triton_kernel(kernel: object) -> str:
    while hasattr(kernel, "fn"):
        kernel = kernel.fn
    return f"The Triton kernel {getattr(kernel, '__name__', kernel)}"


def _guard_array_interface() -> None:
    real = vars(torch.Tensor)["__cuda_array_interface__"]

    def interface(self: torch.Tensor) -> object:
        if self.device.type == "mesh":
            raise _NoInterface(
                f"__cuda_array_interface__ needs an address, but tensors lie on the workers. {_USE_A_COPY}"
            )
        return real.fget(self)

    assign(torch.Tensor, "__cuda_array_interface__", property(interface))


def _guard_extensions(module: ModuleType) -> None:
    build = module._jit_compile

    def build_unless_cuda(name: str, sources: Any, *args: object, **kwargs: object) -> object:  # noqa: ANN401
        files = [sources] if isinstance(sources, str) else sources
        if is_on() and any(str(file).endswith(".cu") for file in files):
            refuse(f"The CUDA extension {name}", _USE_OPS)
        return build(name, sources, *args, **kwargs)

    assign(module, "_jit_compile", build_unless_cuda)
