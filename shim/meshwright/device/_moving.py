"""Lets `Module.to` hand a parameter's memory over to the device, where a copy would be dropped at once anyway."""

from collections.abc import Callable

import torch
from torch import nn

from meshwright._patches import wrap

Conversion = Callable[[torch.Tensor], torch.Tensor]

# Those of `to`, `cuda` and `mesh`, which neither keep nor change the tensor that they are given.
_KNOWN_CONVERSIONS = (nn.Module.__module__, torch.utils.backend_registration.__name__)


def install() -> None:
    wrap(nn.Module, "_apply", _apply)


class _Offering:
    def __init__(self, convert: Conversion) -> None:
        self.convert = convert
        self.parameters: set[int] = set()

    def __call__(self, tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in self.parameters or not tensor.is_cpu:
            return self.convert(tensor)
        try:
            torch.ops.meshwright.offer_storage(tensor)
            return self.convert(tensor)
        finally:
            torch.ops.meshwright.offer_storage(None)


def _apply(plain: Callable[..., object], module: nn.Module, fn: Conversion, *args: object, **kwargs: object) -> object:
    """Only a parameter is moved in place. A buffer is replaced, and whoever holds the old one may still write to it."""
    in_place = not torch.__future__.get_overwrite_module_params_on_conversion()
    if in_place and getattr(fn, "__module__", None) in _KNOWN_CONVERSIONS:
        fn = _Offering(fn)
    if isinstance(fn, _Offering):
        fn.parameters.update(id(held) for held in module._parameters.values() if type(held) is nn.Parameter)
    return plain(module, fn, *args, **kwargs)
