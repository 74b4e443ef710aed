"""The script's side of a run that has failed: its exception, and optimizers that forget the steps which never ran."""

import sys
import weakref
from collections import deque
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from meshwright import _recorder
from meshwright._holders import roots
from meshwright._imports import when_imported
from meshwright._wrapping import wrap


class RunError(RuntimeError):
    """An op has failed on the workers."""


class RunIndexError(RunError, IndexError):
    """Scripts expect an IndexError from the CPU, and a RuntimeError from a GPU."""


_CLASSES: dict[str, type[Exception]] = {"Index": RunIndexError, "Memory": torch.OutOfMemoryError, "Other": RunError}
SURVIVABLE = tuple(_CLASSES.values())


class _Step(NamedTuple):
    """What an optimizer kept in this process before a step. The recorder looks after what is on the device."""

    start: int
    optimizer: weakref.ref[Optimizer]
    # For each weight that had any state: its id, and the entries by name, with None for those on the device.
    entries: list[tuple[int, dict[str, Any]]]


# More than the script can be ahead of the workers.
_STEPS: deque[_Step] = deque(maxlen=8)
_OPTIMIZERS: weakref.WeakSet[Optimizer] = weakref.WeakSet()


def note_step(optimizer: Optimizer, start: int) -> None:
    """`start` is the number of its first op."""
    entries = [
        (id(weight), {name: _number_in(value) for name, value in state.items()})
        for weight, state in optimizer.state.items()
        if isinstance(state, dict)
    ]
    _STEPS.append(_Step(start, weakref.ref(optimizer), entries))
    _OPTIMIZERS.add(optimizer)


def _number_in(value: object) -> object:
    if isinstance(value, torch.Tensor):
        return value.item() if value.is_cpu and value.dim() == 0 else None
    return value if isinstance(value, int | float) else None


def error_for(kind: str, text: bytes, undone: int | None) -> Exception:
    """The recorder raises it, after it has undone all ops from that number on."""
    if undone is not None:
        with torch._C._DisableTorchDispatch():
            while _STEPS and _STEPS[-1].start >= undone:
                _undo(_STEPS.pop())
            _drop_failed_gradients()
    return _CLASSES[kind](text.decode(errors="replace"))


def _undo(step: _Step) -> None:
    optimizer, before = step.optimizer(), dict(step.entries)
    for weight, state in optimizer.state.items() if optimizer else ():
        numbers = before.get(id(weight), {})
        for name in list(state) if isinstance(state, dict) else ():
            if name not in numbers:
                del state[name]
            elif numbers[name] is not None and isinstance(state[name], torch.Tensor):
                state[name].fill_(numbers[name])
            elif numbers[name] is not None:
                state[name] = numbers[name]


def _drop_failed_gradients() -> None:
    """As if the backward pass had never come. A script that clears its gradients after a step has not done so."""
    weights = [weight for root in roots() for weight in torch.nn.Module.parameters(root)]
    weights += [weight for each in _OPTIMIZERS for group in each.param_groups for weight in group["params"]]
    for weight in weights:
        if weight.is_leaf and weight.grad is not None and torch.ops.meshwright.has_failed(weight.grad):
            weight.grad = None


def watch_for_debuggers() -> None:
    """A script that does not meet its job's failure is stopped, but not while a person is looking into it."""

    def begin_debugging(plain: Callable[[object], None], debugger: object) -> None:
        _recorder.spare_script()
        plain(debugger)

    def watch_bdb(bdb: ModuleType) -> None:
        wrap(bdb.Bdb, "reset", begin_debugging)
        if isinstance(getattr(sys.gettrace(), "__self__", None), bdb.Bdb):
            _recorder.spare_script()

    when_imported("bdb", watch_bdb)
    when_imported("pydevd", lambda _: _recorder.spare_script())
