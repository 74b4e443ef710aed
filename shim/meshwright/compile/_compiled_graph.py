"""Chooses, for each call of a compiled graph, the capture to replay. Failing that, it runs the graph op by op."""

import functools
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from meshwright._notice import notice
from meshwright._recorder import describe_capture_inputs
from meshwright.compile._captures import WATCHED, Capture, NotCapturable, first_line
from meshwright.compile._program import Places, Program
from meshwright.device._places import pinned_by_script
from meshwright.device._tracking import running_calls

V = TypeVar("V")

MOST_MODELS = 256
MOST_CAPTURES = 64
# Beyond so many captures, inputs of a new kind must come twice to earn one. A number that never repeats thus stops
# costing a capture in each call.
FREE_CAPTURES = 8
MOST_REMEMBERED_MISSES = 1024

_EXPLAINED: set[str] = set()


class _Recent(Generic[V]):
    """Forgets the entry that has gone unused for longest."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: OrderedDict[Hashable, V] = OrderedDict()

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: Hashable) -> V | None:
        value = self._entries.pop(key, None)
        return None if value is None else self.add(key, value)

    def add(self, key: Hashable, value: V) -> V:
        self._entries[key] = value
        if len(self._entries) > self._capacity:
            self._entries.popitem(last=False)
        return value


class _Model:
    """What differs between the modules that share a graph."""

    def __init__(self, places: Places) -> None:
        self.places = places
        self.captures: _Recent[Capture] = _Recent(MOST_CAPTURES)
        self.misses: _Recent[bool] = _Recent(MOST_REMEMBERED_MISSES)


class CompiledGraph:
    def __init__(self, program: Program, on_mesh: Sequence[bool], parameters: Sequence[int]) -> None:
        """`on_mesh` marks the inputs that are mesh tensors. The others are part of a capture's identity."""
        self._program, self._parameters = program, parameters
        self._tensors = [index for index, marked in enumerate(on_mesh) if marked]
        self._others = [index for index, marked in enumerate(on_mesh) if not marked]
        self._models: _Recent[_Model] = _Recent(MOST_MODELS)
        self._given_up = False
        # Among the tensors: those that a capture has written or returned a view of, and those that may be windows.
        self._shared: set[int] = set()
        self._only_read: list[int] = []

    def bind(self, args: Sequence[Any]) -> Callable[[Sequence[Any]], Sequence[Any]]:
        """The graph as a function, for the modules of this call. `args` are as Dynamo passes them."""
        calls = running_calls()
        key = calls[-1].place if calls else None, pinned_by_script(), *map(id, map(args.__getitem__, self._parameters))
        model = self._models.get(key) or self._models.add(key, _Model(self._program.find_places()))
        return functools.partial(self._call, model)

    def give_up(self, reason: str) -> None:
        """All later calls run op by op."""
        self._given_up = True
        self._explain(reason)

    def _explain(self, reason: str) -> None:
        if reason not in _EXPLAINED:
            _EXPLAINED.add(reason)
            notice(f"the graph compiled at {self._program.line} goes to the workers op by op, as {reason}.")

    def _call(self, model: _Model, args: Sequence[Any]) -> Sequence[Any]:
        if not self._given_up:
            tensors = list(map(args.__getitem__, self._tensors))
            if capture := self._find_capture(model, args, tensors):
                return capture(tensors)
        return self._program.run(model.places, *args)

    def _find_capture(self, model: _Model, args: Sequence[Any], tensors: list[Tensor]) -> Capture | None:
        kinds = describe_capture_inputs(tensors)
        if not kinds or torch._C._are_functorch_transforms_active():
            self._explain(WATCHED)
            return None
        if self._cut_windows(tensors):
            kinds = describe_capture_inputs(tensors)
        key = (kinds, *[_identity(args[index]) for index in self._others])
        if capture := model.captures.get(key):
            return capture
        if len(model.captures) >= FREE_CAPTURES and not model.misses.get(hash(key)):
            model.misses.add(hash(key), True)
            self._explain(
                f"it has met over {FREE_CAPTURES} sets of sizes and numbers. Those that recur become captures"
            )
            return None
        try:
            return model.captures.add(key, self._record(model.places, args, tensors))
        except Exception as error:  # If it is the script's own, the run op by op raises it again.
            self.give_up(first_line(error))
            return None

    def _cut_windows(self, tensors: list[Tensor]) -> bool:
        """Gives a slice that moves along a data set the same geometry each time. Returns whether there may be one."""
        slices = [index for index in self._only_read if tensors[index].storage_offset()]
        for index in slices:
            tensor = tensors[index]
            storage = tensor.untyped_storage()
            if not tensor.requires_grad and all(storage is not tensors[i].untyped_storage() for i in self._shared):
                tensors[index] = torch.ops.meshwright.cut_window(tensor)
        return bool(slices)

    def _record(self, places: Places, args: Sequence[Any], tensors: list[Tensor]) -> Capture:
        others = {index: _copy(args[index]) for index in self._others}

        def run(inputs: list[Tensor]) -> Sequence[Any]:
            given = others | dict(zip(self._tensors, inputs, strict=True))
            return self._program.run(places, *(given[index] for index in range(len(given))))

        random_state = torch.get_rng_state()
        try:
            capture = Capture(run, tensors, self.give_up)
            if not torch.equal(random_state, torch.get_rng_state()):
                raise NotCapturable("it draws random numbers on the CPU")
        finally:
            torch.set_rng_state(random_state)
        if any(isinstance(other, Tensor) and other._version for other in others.values()):
            raise NotCapturable("it writes to a tensor on the CPU")
        self._shared |= {index for index, needed in enumerate(capture.needs_storages) if needed}
        self._only_read = [i for i, tensor in enumerate(tensors) if not (i in self._shared or tensor.requires_grad)]
        return capture


def _identity(number: Tensor | float) -> str:
    """Unlike equality, it tells 0.0 from -0.0, and finds NaN again."""
    return repr(number.item() if isinstance(number, Tensor) else number)


def _copy(number: Tensor | float) -> Tensor | float:
    if not isinstance(number, Tensor):
        return number
    with torch.inference_mode(False):
        return number.clone()
