"""Finds out whether a saved state suits an object, as `load_state_dict` takes much that fails only at the next step."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import optim

# The tensors of each weight's shape that PyTorch's optimizers need once they have any state for it.
_STATE_OF = {
    optim.Adadelta: ("square_avg", "acc_delta"),
    optim.Adagrad: ("sum",),
    optim.Adam: ("exp_avg", "exp_avg_sq"),
    optim.Adamax: ("exp_avg", "exp_inf"),
    optim.AdamW: ("exp_avg", "exp_avg_sq"),
    optim.ASGD: ("ax",),
    optim.NAdam: ("exp_avg", "exp_avg_sq"),
    optim.RAdam: ("exp_avg", "exp_avg_sq"),
    optim.RMSprop: ("square_avg",),
    optim.Rprop: ("prev", "step_size"),
    optim.SGD: ("momentum_buffer",),
    optim.SparseAdam: ("exp_avg", "exp_avg_sq"),
}

Path = tuple[object, ...]
Misfit = tuple[Path, str]  # Where in the object's state, and the end of a sentence about it.


def misfits(target: Any, saved: object) -> Iterator[Misfit]:  # noqa: ANN401
    if isinstance(target, optim.Optimizer):
        return _of_optimizer(target, saved)
    own = target.state_dict()
    return _of_scheduler(own, saved) if isinstance(target, optim.lr_scheduler.LRScheduler) else _of_any(own, saved, ())


def of_tensor(own: torch.Tensor, shape: list[int], dtype: torch.dtype) -> str | None:
    """A precision may change, but no part of a number be dropped."""
    if list(own.shape) != shape:
        return f"has the shape {list(own.shape)}, but {shape} there"
    return None if torch.can_cast(dtype, own.dtype) else f"has the type {own.dtype}, but {dtype} there"


def _of_any(own: object, saved: object, path: Path) -> Iterator[Misfit]:
    """Only the object knows which of its entries may come and go, or which of its empty tensors will grow."""
    if isinstance(own, torch.Tensor) and isinstance(saved, torch.Tensor):
        if own.numel() > 0 and (problem := of_tensor(own, list(saved.shape), saved.dtype)):
            yield path, problem
    elif isinstance(own, Mapping) and isinstance(saved, Mapping):
        for key in own.keys() & saved.keys():
            yield from _of_any(own[key], saved[key], (*path, key))
    elif isinstance(own, list | tuple) and isinstance(saved, list | tuple):
        for index, pair in enumerate(zip(own, saved, strict=False)):
            yield from _of_any(*pair, (*path, index))
    elif isinstance(own, Mapping) and saved is not None:
        yield path, f"is a dict, but a {type(saved).__name__} there"


def _of_scheduler(own: dict[str, Any], saved: object) -> Iterator[Misfit]:
    """It takes whatever it is given as its attributes. The private ones change with PyTorch's releases."""
    if not isinstance(saved, dict):
        yield (), f"is a scheduler, but a {type(saved).__name__} there"
        return
    for key in own.keys() - saved.keys():
        if not key.startswith("_"):
            yield (key,), "is not there"
    if (ours := len(own.get("base_lrs", ()))) != (theirs := len(saved.get("base_lrs", ()))):
        yield (), f"is for {ours} groups of parameters, but for {theirs} there"


def _of_optimizer(optimizer: optim.Optimizer, saved: object) -> Iterator[Misfit]:
    if not isinstance(saved, dict) or not {"state", "param_groups"} <= saved.keys():
        yield (), "is an optimizer, but something else there"
        return
    groups = saved["param_groups"]
    ours, theirs = ([len(group["params"]) for group in each] for each in (optimizer.param_groups, groups))
    if ours != theirs:
        yield (), f"has groups of {ours} parameters, but of {theirs} there"
        return
    # PyTorch fills in the flags that an earlier release lacked.
    settings = {name for name, value in optimizer.defaults.items() if not isinstance(value, bool | None)}
    needed = next((_STATE_OF[kind] for kind in type(optimizer).__mro__ if kind in _STATE_OF), ())
    for own_group, group in zip(optimizer.param_groups, groups, strict=True):
        if missing := sorted(settings - group.keys()):
            yield (), f"is of the kind {type(optimizer).__name__}, but has no {' or '.join(missing)} there"
        for weight, number in zip(own_group["params"], group["params"], strict=True):
            state = saved["state"].get(number, {})
            for name in needed if state else ():
                if name not in state:
                    yield ("state", number, name), "is not there"
            expected = dict.fromkeys(needed, weight) | _factors_of(optimizer, weight) | optimizer.state.get(weight, {})
            yield from _of_any(expected, state, ("state", number))


def _factors_of(optimizer: optim.Optimizer, weight: torch.Tensor) -> dict[str, torch.Tensor]:
    """Adafactor keeps a matrix's variance by rows and by columns."""
    if not isinstance(optimizer, optim.Adafactor):
        return {}
    like = torch.empty_like(weight, device="meta")
    return {"variance": like} | ({"row_var": like[..., :1], "col_var": like[..., :1, :]} if like.dim() > 1 else {})
