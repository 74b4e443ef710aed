"""The CUDA stand-in: its state, and the ways in which its parts replace a name of PyTorch's."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar, cast

import torch

from meshwright._mock_cuda import SWITCH
from meshwright._patches import assign, require_listed

T = TypeVar("T")

_ABSENT = object()
_SWAPS: list[tuple[object, str, object, object]] = []  # The owner, the name, the real value, and ours.
_on = False


def is_on() -> bool:
    return _on


def translate(device: T) -> T:
    """The mesh device for a CUDA one, as a string or a torch.device like it. Anything else is returned as it is."""
    if _on and isinstance(device, torch.device) and device.type == "cuda":
        return cast(T, torch.device("mesh", device.index))
    if _on and isinstance(device, str) and device.partition(":")[0] == "cuda":
        return cast(T, device.replace("cuda", "mesh"))
    return device


def replace(owner: object, name: str, ours: Callable[..., object]) -> None:
    """Makes a function call `ours` while the stand-in is on, also for whoever takes a reference to it meanwhile."""
    real = getattr(owner, name)

    @functools.wraps(real)
    def switched(*args: object, **kwargs: object) -> object:
        return (ours if _on else real)(*args, **kwargs)

    assign(owner, name, switched)
    # A package exports what one of its modules defines.
    home = sys.modules.get(getattr(real, "__module__", ""))
    if inspect.ismodule(owner) and getattr(home, name, None) is real:
        setattr(home, name, switched)


def swap(owner: object, name: str, ours: object) -> None:
    """For what is not a function: the attribute itself changes with the switch."""
    require_listed(owner, name)
    _SWAPS.append((owner, name, vars(owner).get(name, _ABSENT), ours))


def refuse(what: str, alternative: str) -> NoReturn:
    raise NotImplementedError(f"{what} needs a GPU in this process, but tensors lie on the workers. {alternative}")


def refusal(what: str, alternative: str) -> Callable[..., Any]:
    return lambda *args, **kwargs: refuse(what, alternative)


def follow_switch() -> None:
    """Once all parts have made their replacements."""
    SWITCH.apply = _turn
    _turn(SWITCH.wanted)


def _turn(on: bool) -> None:
    global _on
    if on == _on:
        return
    _on = on
    torch.ops.meshwright.switch_cuda(on)
    for owner, name, real, ours in _SWAPS:
        if on or real is not _ABSENT:
            setattr(owner, name, ours if on else real)
        else:
            delattr(owner, name)
    _forget_answers()


def _forget_answers() -> None:
    """Transformers asks only once what devices there are, which may have been before `mw.init`."""
    module = sys.modules.get("transformers.utils.import_utils")
    for name, function in list(vars(module).items()) if module else ():
        if name.startswith("is_torch_") and hasattr(function, "cache_clear"):
            function.cache_clear()
