"""The script's side of a run that has failed: its exception, and optimizers that forget the steps which never ran."""

import gc
import sys
import weakref
from collections import deque
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.modules.module import (
    register_module_buffer_registration_hook,
    register_module_parameter_registration_hook,
)
from torch.optim import Optimizer

from meshwright import _recorder
from meshwright._imports import when_imported
from meshwright._patches import wrap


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


# More than the script can be ahead of the workers. The steps that one backward pass takes from its hooks are one entry.
_STEPS: deque[tuple[int, list[_Step]]] = deque(maxlen=8)
# During an optimizer's step: the tensors of its state, each with its dictionary and name.
_HELD: weakref.WeakKeyDictionary[Optimizer, list[tuple[dict[str, Any], str, Tensor]]] = weakref.WeakKeyDictionary()


def begin_step(optimizer: Optimizer, start: int, backward_pass: int) -> None:
    """`start` is the number of its first op. `backward_pass` is negative outside any."""
    states = {id(weight): state for weight, state in optimizer.state.items() if isinstance(state, dict)}
    entries = [(key, {name: _number_in(value) for name, value in state.items()}) for key, state in states.items()]
    if backward_pass < 0 or not _STEPS or _STEPS[-1][0] != backward_pass:
        _STEPS.append((backward_pass, []))
    _STEPS[-1][1].append(_Step(start, weakref.ref(optimizer), entries))
    if not type(optimizer).__module__.startswith("torch.optim."):  # Those write in place.
        _HELD[optimizer] = [
            (state, name, value) for state in states.values() for name, value in state.items() if _is_plain(value)
        ]


def end_step(optimizer: Optimizer) -> None:
    for state, name, tensor in _HELD.pop(optimizer, ()):
        _note_rebinding(tensor, state.get(name))


def _is_plain(value: object) -> TypeGuard[Tensor]:
    """Looks only at the class, so it sets off no lazy module or proxy."""
    kind = type(value)
    return issubclass(kind, Tensor) and kind.__torch_dispatch__ is Tensor.__torch_dispatch__


def _note_rebinding(tensor: object, heir: object) -> None:
    if heir is not tensor and _is_plain(tensor) and _is_plain(heir):
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            torch.ops.meshwright.note_rebinding(tensor, heir)


def watch_modules() -> None:
    """The recorder itself sees an assignment to `.data`, but not one to a module's attribute."""

    def before_assignment(module: nn.Module, name: str, heir: Tensor | None) -> None:
        if not is_dynamo_compiling():
            _note_rebinding(module._buffers.get(name, module._parameters.get(name)), heir)

    register_module_buffer_registration_hook(before_assignment)
    register_module_parameter_registration_hook(before_assignment)


def _number_in(value: object) -> object:
    if isinstance(value, torch.Tensor):
        return value.item() if value.is_cpu and value.dim() == 0 else None
    return value if isinstance(value, int | float) else None


def error_for(kind: str, text: bytes, undone: int | None) -> Exception:
    """The recorder raises it, after it has undone all ops from that number on."""
    if undone is not None:
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            for _, steps in reversed(_STEPS):
                while steps and steps[-1].start >= undone:
                    _undo(steps.pop())
            _put_back()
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


def _put_back() -> None:
    """Undoes rebindings, and drops failed gradients: a script that clears them after a step has not done so."""
    living = gc.get_objects()
    for each in living:
        if _is_plain(each) and each.is_leaf and (each.requires_grad or isinstance(each, nn.Parameter)):
            if (earlier := torch.ops.meshwright.take_forerunner(each)) is not None:
                each.data = earlier.to(each.dtype)
            if each.grad is not None and torch.ops.meshwright.has_failed(each.grad):
                each.grad = None
    tables = [vars(each).get("_buffers") for each in living if issubclass(type(each), nn.Module)]
    tables += [
        state for each in living if issubclass(type(each), Optimizer) for state in vars(each).get("state", {}).values()
    ]
    for table in tables:
        for name, value in table.items() if isinstance(table, dict) else ():
            if _is_plain(value) and (earlier := torch.ops.meshwright.take_forerunner(value)) is not None:
                table[name] = earlier.to(value.dtype)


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
