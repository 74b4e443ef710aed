"""Follows the script's optimizers: their steps end the segments, and their weights are the plan's."""

import sys
import weakref
from collections.abc import Callable

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from meshwright import _recorder
from meshwright._patches import wrap
from meshwright._tensors import local_of
from meshwright._uncompiled import outside_graphs
from meshwright.device import _advice, _device, _failures, _tracking

_SEEN: weakref.WeakSet[Optimizer] = weakref.WeakSet()
# PyTorch's own updates read these for each weight, and so make them on the CPU.
_COUNTS = ("step", "mu_product")
_has_stepped = False
_flushing_pass = -1  # The backward pass at whose end the tape is cut.


def install() -> None:
    for hook in (_advice.first_step_check(), _check_globs, _mark_weights, _begin_step):
        register_optimizer_step_pre_hook(outside_graphs(hook))
    register_optimizer_step_post_hook(outside_graphs(_end_step))
    wrap(Optimizer, "load_state_dict", _load_state_dict)


def has_stepped() -> bool:
    return _has_stepped


def _mark_weights(optimizer: Optimizer, *_: object) -> None:
    """Parameters are known by their class. A plain tensor is a weight if an optimizer updates it."""
    if optimizer not in _SEEN:
        _SEEN.add(optimizer)
        for group in optimizer.param_groups:
            for weight in group["params"]:
                torch.ops.meshwright.mark_weight(local_of(weight))


def _check_globs(*_: object) -> None:
    if _recorder.has_recorded() and not _device._is_in_bad_fork() and (text := _tracking.unmatched_globs()):
        raise ValueError(text)


def _begin_step(optimizer: Optimizer, *_: object) -> None:
    if not _device._is_in_bad_fork():
        _failures.begin_step(optimizer, _recorder.begin_update(), torch._C._current_graph_task_id())


def _end_step(optimizer: Optimizer, *_: object) -> None:
    """Optimizers that step from the hooks of a backward pass share one run, at its end."""
    global _flushing_pass, _has_stepped
    if _device._is_in_bad_fork():
        return
    _has_stepped = True
    _failures.end_step(optimizer)
    if (backward_pass := torch._C._current_graph_task_id()) < 0:
        _recorder.flush()
    elif backward_pass != _flushing_pass:
        _flushing_pass = backward_pass
        torch.autograd.Variable._execution_engine.queue_callback(_recorder.flush)


def keep_on_host(counts: list[Tensor]) -> None:
    """Moves them in place, with one read for each type."""
    for dtype in {count.dtype for count in counts}:
        if strays := [count for count in counts if count.device.type == "mesh" and count.dtype == dtype]:
            for count, value in zip(strays, torch.stack(strays).cpu(), strict=True):
                count.data = value.clone()


def _load_state_dict(plain: Callable[..., None], optimizer: Optimizer, *args: object, **kwargs: object) -> None:
    plain(optimizer, *args, **kwargs)
    is_pytorchs = any(
        kind is not Optimizer and kind.__module__.startswith("torch.optim.") for kind in type(optimizer).__mro__
    )
    counts = []
    for group in optimizer.param_groups:
        for weight in group["params"]:
            state = optimizer.state.get(weight, {})
            if is_pytorchs and not (group.get("capturable") or group.get("differentiable")):
                for name in (name for name in _COUNTS if isinstance(state.get(name), Tensor)):
                    state[name] = state[name].detach()  # The caller's own tensor stays where it is.
                    counts.append(state[name])
            if local_of(weight) is not weight:
                _distribute_like(weight, state)
    keep_on_host(counts)


def _distribute_like(weight: Tensor, state: dict[str, object]) -> None:
    """`mw.load` gives plain tensors."""
    kind = sys.modules["torch.distributed.tensor"].DTensor
    for name, value in state.items():
        if type(value) is Tensor and name not in _COUNTS and value.shape == weight.shape:
            state[name] = kind.from_local(value, weight.device_mesh, weight.placements)  # type: ignore[attr-defined]
